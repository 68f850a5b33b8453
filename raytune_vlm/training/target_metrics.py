"""The metrics by which a recipe chooses weights and trials."""

from collections.abc import Collection

from raytune_vlm.errors import UserError


def require_metrics(offered: Collection[str], best_metric: str | None, sweep_metric: str | None) -> None:
    """Asked once the task has seen its data, and again of each evaluation, since only that shows what is scored."""
    for key, metric in (("train.best_metric", best_metric), ("tune.metric", sweep_metric)):
        if metric and metric not in offered:
            advice = f"choose from {', '.join(offered)}" if offered else "the validation split gives no score at all"
            raise UserError(f"{key}: these labels give no '{metric}'; {advice}")
