"""Checks a recipe as far as can be without its data, its weights or Ray, and counts its model's parameters."""

from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RevisionNotFoundError

from raytune_vlm.errors import UserError
from raytune_vlm.events import Sink, WarningEvent
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.models.files import weights_unread
from raytune_vlm.models.footprint import Footprint
from raytune_vlm.models.settings import Device
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.language import LanguageTask


def checked_sizes(recipes: list[Recipe], device: Device, sink: Sink) -> list[Footprint | None]:
    """None for a model that only the pods may be able to read, or whose size depends on the data."""
    sizes: dict[str, Footprint | None] = {}
    keys = [one.model_dump_json(exclude={"train": {"lr"}, "tune": True}) for one in recipes]
    for key, recipe in dict(zip(keys, recipes, strict=True)).items():
        try:
            with weights_unread():
                sizes[key] = _checked_size(recipe, device, sink)
        except (UserError, OSError) as error:
            if not _out_of_reach(error):
                raise
            sink(WarningEvent(f"The model cannot be read from here, so it is neither checked nor sized: {error}"))
    return [sizes.get(key) for key in keys]


def _checked_size(recipe: Recipe, device: Device, sink: Sink) -> Footprint | None:
    task = checked_task(recipe, device, sink)
    if isinstance(task, LanguageTask):
        _ = task.tokeniser  # making it checks the processor's settings and the template
    for source in recipe.data.train + recipe.data.validation + recipe.data.test:
        task.check_source(source, labelled=True)
    for metric in task.custom_metrics:
        metric.load()
    return None if task.needs_fit() else task.footprint()


def _out_of_reach(error: Exception) -> bool:
    """The hub answers for a private model as it does for a misspelt one."""
    of_hub = isinstance(error.__context__, HfHubHTTPError | LocalEntryNotFoundError)
    return isinstance(error, OSError) or (of_hub and not isinstance(error.__context__, RevisionNotFoundError))
