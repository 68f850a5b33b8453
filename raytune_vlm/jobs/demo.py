"""The verb `demo`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytune_vlm.jobs.train import train
from raytune_vlm.tasks.chat.screens import write_screens

_RECIPE = """\
# Made by `raytune-vlm demo`. To train on your own data, copy it and change `data`.
task: chat
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
lora: {rank: 8, alpha: 16}
data:
  train: [{path: data/train.json, format: llava, images: data/images}]
  validation: [{path: data/validation.json, format: llava, images: data/images}]
train: {epochs: 2, global_batch_size: 8, lr: 1e-3}
eval: {max_new_tokens: 12}
output: run
"""


def demo(output: str | os.PathLike[str] = "runs/demo", overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Draw screenshots into a local folder and fine-tune SmolVLM to read them. Returns what `train` does."""
    folder = Path(output)
    if not (folder / "demo.yaml").exists():
        write_screens(folder / "data", "train", 40)
        write_screens(folder / "data", "validation", 12)
        (folder / "demo.yaml").write_text(_RECIPE)
    print(f"The demo's screenshots, questions and recipe are in {folder}", flush=True)
    return train(folder / "demo.yaml", overrides)
