"""Opens a run, an export or a recipe for answering in this process, without Ray."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.ray import cards
from raytune_vlm.jobs.run.exported import read_recipe
from raytune_vlm.jobs.run.saved import recipe_of, run_folder
from raytune_vlm.models.settings import Placement
from raytune_vlm.recipe import Recipe, RecipeLike, load_recipe
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.training.layout import Layout
from raytune_vlm.training.memory import Budget, Memory

if TYPE_CHECKING:
    from raytune_vlm.inference import Predictor


def recipe_to_predict(run: RecipeLike, overrides: Iterable[str] = ()) -> Recipe:
    """An export may be a stranger's, so only an override lets it run code of its own."""
    if (folder := run_folder(run)) and not folder.record():
        return load_recipe(read_recipe(folder.uri), ["model.trust_remote_code=false", *overrides])
    return load_recipe(recipe_of(run), overrides)


def _card(recipe: Recipe, say: Callable[[str], None]) -> cards.Card | None:
    import torch

    if recipe.scale.device != "cpu" and (cards.installed() or torch.cuda.device_count()):
        if isinstance(card := cards.probe(), UserError):
            raise card
        return card
    if recipe.scale.device == "gpu":  # a run from a cluster may be asked on a laptop
        say("scale.device is gpu, but this machine has none, so the CPU answers.")
    return None


def predictor_of(recipe: Recipe, say: Callable[[str], None], task: Task | None = None) -> "Predictor":
    """`task` is the recipe's, where it is made already."""
    import torch

    from raytune_vlm.inference import Predictor
    from raytune_vlm.training.evaluation import usual_budget

    task, card = task or recipe.make_task(), _card(recipe, say)
    placement = Placement(torch.device("cuda" if card else "cpu"), cards.precision(recipe, card) if card else "fp32")
    footprint = functools.cache(task.footprint)

    def budget(longest: int, new_tokens: int) -> Budget:
        if not card or not (size := footprint()):
            return usual_budget(recipe.scale, on_gpu=bool(card))
        scoring = recipe.eval.model_copy(update={"generate": True, "max_new_tokens": new_tokens})
        memory = Memory(
            size, Layout("gpu", placement.precision, 0, {}), recipe.scale, scoring, recipe.model.quantization
        )
        return memory.scoring_budget(card.memory, longest)

    return Predictor(task, placement, recipe.eval.max_new_tokens, next(iter(recipe.data.train), None), budget)


def load_predictor(run: RecipeLike, overrides: Iterable[str] = ()) -> "Predictor":
    """Of a finished run's folder, an export's, or a recipe's untuned model. It takes the GPU if there is one."""
    return predictor_of(recipe_to_predict(run, overrides), lambda text: print(text, file=sys.stderr))


class Answerer:
    """A prompt at a time, as a line of predictions.jsonl."""

    def __init__(self, recipe: Recipe) -> None:
        self.predictor = load_predictor(recipe)

    def __call__(self, prompt: str, images: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
        from raytune_vlm.inference import Prompt

        return self.predictor.predict([Prompt(prompt, images)])[0].line
