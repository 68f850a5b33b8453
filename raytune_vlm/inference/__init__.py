"""A tuned model as a `Predictor`, in this process and without Ray. `raytune_vlm.load_predictor` opens one."""

from raytune_vlm.inference.inputs import Prompt
from raytune_vlm.inference.predictor import Prediction, Predictor
from raytune_vlm.lm.sampling import Completion, Delta, SamplingParams

__all__ = ["Completion", "Delta", "Prediction", "Predictor", "Prompt", "SamplingParams"]
