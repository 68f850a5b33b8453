"""Answers single prompts in this process, since starting Ray would take longer than the answer."""

import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.plan import Plan
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.ray import cards
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import Recipe, absolute
from raytune_vlm.tasks.reading import collect, plan_readings, run_here
from raytune_vlm.tasks.steps import StepMaker


class Answerer:
    """Loads the model for the first prompt, and keeps it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.task = recipe, recipe.make_task()
        self._scorer: Any = None

    def _load(self) -> Any:
        import torch

        from raytune_vlm.training.evaluation import Scorer

        wanted, device = self.recipe.scale.device, "cpu"
        precision: Precision = "fp32"
        if wanted != "cpu" and (cards.installed() or torch.cuda.device_count()):
            if isinstance(card := cards.probe(), UserError):
                raise card
            device, precision = "cuda", cards.precision(self.recipe, card)
        elif wanted == "gpu":  # a run from a cluster may be asked on a laptop
            print("scale.device is gpu, but this machine has none, so the CPU answers.", file=sys.stderr)
        return Scorer(self.task, torch.device(device), precision, True, self.recipe.eval.max_new_tokens)

    def __call__(self, prompt: str, images: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
        """The prompt goes through the same reader as training data, so the model sees it the same way."""
        paths, sources = [absolute(image) for image in images], self.recipe.data.train
        if (question := self.task.question(prompt, paths, sources[0] if sources else None)) is None:
            raise UserError(f"the task '{self.recipe.task}' takes no prompts; predict for a split instead")
        with tempfile.TemporaryDirectory() as folder:
            storage.write_json(file := f"{folder}/prompt.json", question[0])
            source = self.task.Source(path=file, format=question[1], images=storage.parent(paths[0]) if paths else None)
            run_here(readings := plan_readings(self.task, source, folder, labelled=False))
            if (manifest := collect(readings)).rejects:
                raise UserError(f"the prompt cannot be used: {manifest.rejects[0]['reason']}")
            self.task.cache = folder  # what it notes of one prompt is not worth keeping
            self.task.fit([], [manifest.samples])
            step = StepMaker(self.task, Plan.once([manifest.samples], 1), 0, 1, 1, training=False)(1)
        self._scorer = self._scorer or self._load()
        return self._scorer(step).in_order()[0]
