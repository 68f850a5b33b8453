"""Programs that were written against earlier releases."""

import importlib
import pickle

import pytest

from raytune_vlm import former_names, load_recipe
from raytune_vlm.tasks.chat.task import ChatTask
from raytune_vlm.tasks.gui.task import GuiTask
from tests.harness import ready_for, said

DOCUMENTED = {
    "jobs.mlflow_model": "_load_pyfunc",
    "jobs.prepare": "check prepare",
    "jobs.evaluate": "evaluate predict",
    "jobs.train": "train",
    "jobs.tune": "tune",
    "models.phi3_vision": "Phi3VProcessor",
    "tasks.chat.conversation": "Conversation Fields Image Text Turn as_list as_text",
    "tasks.chat.settings": "ChatOptions ChatSource",
    "tasks.document.inputs": "items patches",
    "tasks.document.modeling_cream": "CreamModel",
    "tasks.footprint": "Activations Footprint",
    "tasks.graph.decoding": "decode",
    "tasks.graph.network": "GraphConfig GraphTransformer",
    "tasks.graph.pyg": "from_pyg",
    "tasks.gui.records": "Action Element Move Screen",
    "tasks.model": "Request TaskModel cached_form",
    "tasks.protocol": "Arrays Batch Direction Placement Sample Step Task",
    "tasks.view": "Figure Mark Piece View",
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_a_documented_name_imports_from_where_it_was(module):
    found = importlib.import_module(f"raytune_vlm.{module}")
    for value in (getattr(found, name) for name in DOCUMENTED[module].split()):
        assert pickle.loads(pickle.dumps(value)) == value  # noqa: S301


def test_every_moved_module_imports_and_no_other_does():
    for old, homes in former_names._MOVED.items():
        module, home = (importlib.import_module(f"raytune_vlm.{name}") for name in (old, homes.split()[0]))
        assert all(getattr(module, name) is value for name, value in vars(home).items() if not name.startswith("_"))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("raytune_vlm.jobs.absent")


class Earlier(ChatTask):
    scores_plain = True

    def fit(self, train, others):
        self.doubts = [*self.doubts, "these labels look alike"]

    def merit(self, prediction):
        return (7, *super().merit(prediction))


def test_a_task_may_use_the_former_names(recipe_for):
    events = []
    task = ready_for(recipe_for("llama"), f"task={__name__}:Earlier", sink=events.append).task
    assert task.sort_key({"prediction": "a", "target": "a"}) == (7, 1, 1) and task.scores_non_ema
    assert "these labels look alike" in said(events) and task.doubts == task.warnings
    assert GuiTask.merit is GuiTask.sort_key and not load_recipe(recipe_for("llama")).make_task().scores_plain
