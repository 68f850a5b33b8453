"""Writes a trained Cream for use elsewhere, and checks what it wrote."""

import os
from typing import Any

import torch
from peft import PeftModel

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.exporting import CPU, check_logits, load_written, precision_of, store_as
from raytune_vlm.models.loading import load_model
from raytune_vlm.models.settings import Precision
from raytune_vlm.tasks.document.blueprint import ADAPTER, MERGED, Blueprint
from raytune_vlm.tasks.document.inputs import WORD
from raytune_vlm.tasks.document.modeling_cream import CreamModel


def _logits(plan: Blueprint, cream: CreamModel, llm: Any) -> torch.Tensor:
    ids = plan.writer.own("What is the total?")
    page = {name: torch.from_numpy(array[None]) for name, array in plan.blank().items()}
    page["items"] = torch.tensor([[[token, WORD, 1, 1] for token in ids[:3]]]) if plan.config["aux_layers"] else None
    if not plan.config["vision"]:
        del page["patches"]
    spoken = plan.writer.llm and torch.tensor([plan.writer.llm("What is the total?")])
    return cream.eval()(torch.tensor([ids]), **page, llm=llm and llm.eval(), llm_input_ids=spoken).logits


def _merge(plan: Blueprint, llm: PeftModel, folder: str) -> Any:
    """Puts the merged language model in the adapter's place, and returns it as read back."""
    merged = os.path.join(folder, MERGED)
    llm.merge_and_unload().save_pretrained(merged)
    assert plan.writer.llm
    plan.writer.llm.tokenizer.save_pretrained(merged)
    storage.delete(os.path.join(folder, ADAPTER))
    config = os.path.join(folder, "config.json")
    storage.write_json(config, storage.read_json(config) | {"llm_weights": MERGED})
    return load_written(merged, plan.llm_settings)


@torch.no_grad()
def export(plan: Blueprint, trained: Any, weights: str, folder: str, merge: bool) -> float:
    """`plan` starts from the run's weights. The written files must repeat the `trained` model's logits."""
    if merge and plan.adapter and plan.model.quantization:
        raise UserError("--merge: Cream's adapter was trained over quantised weights; export it without merging")
    expected = _logits(plan, trained.cream, trained.llm)
    del trained
    storage.copy_folder(weights, folder)
    llm = plan.llm and load_model(plan.llm, plan.llm_settings, "fp32", CPU)
    if plan.adapter:
        llm = PeftModel.from_pretrained(llm, os.path.join(folder, ADAPTER))
        llm = _merge(plan, llm, folder) if merge else llm
    return check_logits(_logits(plan, CreamModel.from_pretrained(folder), llm), expected)


def finish(plan: Blueprint, folder: str, precision: Precision | None) -> list[str]:
    """Only a merged language model is rounded. Cream's own weights stay in fp32."""
    if plan.llm and plan.writer.llm and os.path.isdir(merged := os.path.join(folder, MERGED)):
        inputs = {"input_ids": torch.tensor([plan.writer.llm("What is the total?")])}
        return store_as(merged, plan.llm_settings, precision or precision_of(plan.llm.config), inputs)
    if precision not in (None, "fp32"):
        raise UserError("--dtype: Cream is kept in fp32, but for a language model that is merged into it")
    return []
