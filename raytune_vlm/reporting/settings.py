"""The `tracking` part of the recipe."""

from typing import Self

from pydantic import Field, model_validator

from raytune_vlm.settings import Location, Settings


class TrackingSettings(Settings):
    mlflow: bool = True
    """Record in MLflow: the server in MLFLOW_TRACKING_URI, or else `mlflow.db` beside the run's folder."""
    mlflow_in_output: bool = False
    """Without a server, give the run an `mlflow.db` of its own, in its folder. `kuberay` sets this."""
    experiment: str = "raytune_vlm"
    """MLflow's experiment, and the Weights & Biases project."""
    name: str | None = None
    """The run's name. Default: its folder's."""
    every: int = Field(1, ge=1)
    """Steps between the points that trackers get. They get every evaluation, and `metrics.jsonl` has every step."""
    tensorboard: bool = False
    """Also write TensorBoard events into the run's folder. Needs the `tensorboard` extra."""
    tensorboard_folder: Location | None = None
    """Write those events under this folder instead, in a folder named as the run is."""
    wandb: bool = False
    """Also record in Weights & Biases, set up by its own environment variables. Needs the `wandb` extra."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tensorboard_folder and not self.tensorboard:
            raise ValueError("tensorboard_folder needs tensorboard: true")
        return self
