"""The `tracking` part of the recipe."""

from raytune_vlm.settings import Settings


class TrackingSettings(Settings):
    mlflow: bool = True
    """Record in MLflow: the server in MLFLOW_TRACKING_URI, or else `mlflow.db` beside the run's folder."""
    experiment: str = "raytune_vlm"
    """MLflow's experiment, and the Weights & Biases project."""
    name: str | None = None
    """The run's name. Default: its folder's."""
    tensorboard: bool = False
    """Also write TensorBoard events into the run's folder. Needs the `tensorboard` extra."""
    wandb: bool = False
    """Also record in Weights & Biases, set up by its own environment variables. Needs the `wandb` extra."""
