"""Collects MiniWoB episodes by search, trains pipelines/gui-miniwob.yaml, and plays seeds that chose nothing."""

from pathlib import Path
from typing import Any

from benchmarks.gui_collected import collected, likeliest_point, parser_for, shipped, trained
from benchmarks.measure import evaluated, lines_of, report
from raytune_vlm.tasks.episodes import Arena, Line, Player
from raytune_vlm.tasks.gui.geometry import Frame
from raytune_vlm.tasks.gui.live.miniwob import SIZE

TEST_SEED = 2_000_000  # training has those from 0, and validation those from a million


def constant_episodes(arena: Arena, steps: Path, frame: Frame) -> list[Line]:
    """Always the one click that finishes the most training episodes in a single step."""
    records = lines_of(steps)
    longer = {(one["site"], one["page"]) for one in records if one["step_history"]}
    boxes = [one["action_meta"] for one in records if (one["site"], one["page"]) not in longer]
    answer = repr({"action": "CLICK", "value": None, "position": frame.write(likeliest_point(boxes))})
    with Player(arena, range(arena.count)) as player:
        while player.asked:
            player.answer([answer] * len(player.asked))
    return player.lines


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--episodes", type=int, default=50, help="of each task, to train on")
    parser.add_argument("--scored", type=int, default=10, help="episodes of each task")
    parser.add_argument("--workers", type=int, default=2, help="that collect")
    arguments = parser.parse_intermixed_args()
    folder, run = arguments.folder, arguments.folder / arguments.name
    unseen = [f"gui.miniwob.first_seed={TEST_SEED}", f"gui.miniwob.episodes={arguments.scored}"]
    task: Any = shipped("gui-miniwob", folder, *arguments.overrides, *unseen).make_task()
    live = task.options.miniwob
    options = [f"--miniwob={','.join(live.tasks)}", f"--zoom={live.zoom}", f"--steps={live.steps}"]
    options += [f"--episodes={arguments.episodes}", f"--workers={arguments.workers}"]
    report("collected", collected(folder / "data/miniwob", *options)["counts"])
    result = trained(shipped("gui-miniwob", folder, *arguments.overrides), run)
    report("training", {key: result[key] for key in ("records", "steps", "best_step", "seconds", "after")})
    frame = task.viewer.frame([round(side * live.zoom) for side in SIZE])

    def show(name: str, lines: list[Line]) -> None:
        report(f"unseen seeds, {name}", {"episodes": len(lines), **task.arena().score(lines)})

    show("trained", evaluated(run, run / f"unseen-{arguments.scored}.jsonl", "live", *unseen))
    show("constant click", constant_episodes(task.arena(), folder / "data/miniwob/metadata/steps-train.jsonl", frame))
    untuned = folder / f"untuned-{arguments.scored}.jsonl"
    show("untuned", evaluated(run.with_suffix(".yaml"), untuned, "live", *unseen, "model.init_from=null"))


if __name__ == "__main__":
    main()
