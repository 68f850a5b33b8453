"""Writes a trained graph model for use elsewhere, and checks what it wrote."""

from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel

from raytune_vlm import storage
from raytune_vlm.tasks.exporting import check_logits, trained_model
from raytune_vlm.tasks.graph.network import GraphConfig, GraphTransformer

if TYPE_CHECKING:
    from raytune_vlm.tasks.graph.task import GraphTask


def _with_adapter(base: str, adapter: str) -> Any:
    with storage.fetched(base) as local:
        config = GraphConfig.from_pretrained(adapter)
        net = GraphTransformer.from_pretrained(local, config=config, ignore_mismatched_sizes=True, dtype=torch.float32)
    return PeftModel.from_pretrained(net, adapter)


@torch.no_grad()
def export(task: "GraphTask", weights: str, folder: str, merge: bool) -> float:
    """`task` starts from the run's weights. Its own model gives the logits that transformers and PEFT must repeat."""
    trained = trained_model(task)
    inputs, base = trained.on_device(task.filler()), task.start.base or ""
    if merge and task.start.adapter:
        with storage.fetched(weights) as adapter:
            _with_adapter(base, adapter).merge_and_unload().save_pretrained(folder, max_shard_size="1000GB")
        task.fitted.write(folder)
    else:
        storage.copy_folder(weights, folder)
    loaded = (
        _with_adapter(base, folder) if task.start.adapter and not merge else GraphTransformer.from_pretrained(folder)
    )
    expected, found = (torch.cat([x.ravel() for x in net(**inputs).values()]) for net in (trained.net, loaded.eval()))
    return check_logits(found, expected)
