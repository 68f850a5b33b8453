"""Writes a trained Cream for use elsewhere, and checks what it wrote."""

import os
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import find_model
from raytune_vlm.models.loading import load_model
from raytune_vlm.tasks.document.blueprint import ADAPTER, MERGED
from raytune_vlm.tasks.document.inputs import WORD
from raytune_vlm.tasks.document.modeling_cream import CreamModel
from raytune_vlm.tasks.exporting import CPU, check_logits, trained_model

if TYPE_CHECKING:
    from raytune_vlm.tasks.document.cream_task import CreamTask


def _logits(task: "CreamTask", cream: CreamModel, llm: Any) -> torch.Tensor:
    ids = task.writer.own("What is the total?")
    page = {name: torch.from_numpy(array[None]) for name, array in task.blank().items()}
    page["items"] = torch.tensor([[[token, WORD, 1, 1] for token in ids[:3]]]) if task.config["aux_layers"] else None
    if not task.config["vision"]:
        del page["patches"]
    spoken = task.writer.llm and torch.tensor([task.writer.llm("What is the total?")])
    return cream.eval()(torch.tensor([ids]), **page, llm=llm and llm.eval(), llm_input_ids=spoken).logits


def _merge(task: "CreamTask", llm: PeftModel, folder: str) -> Any:
    """Puts the merged language model in the adapter's place, and returns it as read back."""
    merged = os.path.join(folder, MERGED)
    llm.merge_and_unload().save_pretrained(merged)
    assert task.writer.llm
    task.writer.llm.tokenizer.save_pretrained(merged)
    storage.delete(os.path.join(folder, ADAPTER))
    config = os.path.join(folder, "config.json")
    storage.write_json(config, storage.read_json(config) | {"llm_weights": MERGED})
    written = task.blueprint.llm_settings.model_copy(update={"name": merged})
    return load_model(find_model(written), written, "fp32", CPU)


@torch.no_grad()
def export(task: "CreamTask", weights: str, folder: str, merge: bool) -> float:
    """`task` starts from the run's weights. Its own model gives the logits that the written files must repeat."""
    plan = task.blueprint
    if merge and plan.adapter and task.model.quantization:
        raise UserError("--merge: Cream's adapter was trained over quantised weights; export it without merging")
    trained = trained_model(task)
    expected = _logits(task, trained.cream, trained.llm)
    del trained
    storage.copy_folder(weights, folder)
    llm = plan.llm and load_model(plan.llm, plan.llm_settings, "fp32", CPU)
    if plan.adapter:
        llm = PeftModel.from_pretrained(llm, os.path.join(folder, ADAPTER))
        llm = _merge(task, llm, folder) if merge else llm
    return check_logits(_logits(task, CreamModel.from_pretrained(folder), llm), expected)
