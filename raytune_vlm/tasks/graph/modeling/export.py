"""Writes a trained graph model for use elsewhere, and checks what it wrote."""

from typing import Any

import torch
from peft import PeftModel

from raytune_vlm import storage
from raytune_vlm.data.batches import Batch
from raytune_vlm.models.exporting import check_logits
from raytune_vlm.tasks.graph.modeling.network import GraphConfig, GraphTransformer
from raytune_vlm.tasks.graph.modeling.start import GraphSpec


def _with_adapter(base: str, adapter: str) -> Any:
    with storage.fetched(base) as local:
        config = GraphConfig.from_pretrained(adapter)
        net = GraphTransformer.from_pretrained(local, config=config, ignore_mismatched_sizes=True, dtype=torch.float32)
    return PeftModel.from_pretrained(net, adapter)


@torch.no_grad()
def export(spec: GraphSpec, trained: Any, probe: Batch, weights: str, folder: str, merge: bool) -> float:
    """`spec` starts from the run's weights. transformers and PEFT must repeat the `trained` model's logits."""
    inputs, base = trained.on_device(probe), spec.start.base or ""
    if merge and spec.start.adapter:
        with storage.fetched(weights) as adapter:
            _with_adapter(base, adapter).merge_and_unload().save_pretrained(folder, max_shard_size="1000GB")
        spec.fitted.write(folder)
    else:
        storage.copy_folder(weights, folder)
    loaded = (
        _with_adapter(base, folder) if spec.start.adapter and not merge else GraphTransformer.from_pretrained(folder)
    )
    expected, found = (torch.cat([x.ravel() for x in net(**inputs).values()]) for net in (trained.net, loaded.eval()))
    return check_logits(found, expected)
