"""The data sets that the benchmarks use, as our recipes and as the peers' conversations."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SHARED = Path(os.environ.get("RAYTUNE_VLM_SHARED", "../shared")).absolute() / "data"
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, RANK, ALPHA, LR = 16, 8, 16, 5e-4
TARGETS = r"(?!.*(vision_model|connector)).*\.(q|k|v|o|gate|up|down)_proj"  # the language model's linears


@dataclass(frozen=True)
class Workload:
    file: Path
    images: Path | None = None
    image: str = "image"
    answer: str = "answer"

    @property
    def model(self) -> str:
        return SMOLVLM if self.images else SMOLLM

    def recipe(self, cache: Path, epochs: int) -> dict[str, Any]:
        source: dict[str, Any] = {"path": str(self.file), "format": "alpaca"}
        if self.images:
            source |= {
                "format": "qa",
                "images": str(self.images),
                "fields": {"image": self.image, "answer": self.answer},
            }
        return {
            "model": {"name": self.model, "processor": {"do_image_splitting": False} if self.images else {}},
            "lora": {"rank": RANK, "alpha": ALPHA},
            "data": {"train": [source], "cache": str(cache)},
            "train": {"epochs": epochs, "global_batch_size": BATCH_SIZE, "lr": LR},
            "eval": {"max_new_tokens": 12},
        }

    def examples(self) -> list[tuple[str, str, Path | None]]:
        """Question, answer and image."""
        records = json.loads(self.file.read_text())
        if self.images:
            return [(one["question"], str(one[self.answer]), self.images / one[self.image]) for one in records]
        return [("\n\n".join(filter(None, [one["instruction"], one["input"]])), one["output"], None) for one in records]


_VQA, _CHARTS = SHARED / "visual-chat/vqa-rad", SHARED / "visual-chat/chartqa/train"
WORKLOADS = {
    "vqa-rad": Workload(_VQA / "VQA_RAD Dataset Public.json", _VQA / "VQA_RAD Image Folder", image="image_name"),
    "chartqa": Workload(_CHARTS / "train_augmented.json", _CHARTS / "png", answer="label"),
    "alpaca": Workload(SHARED / "text/alpaca/alpaca_en_demo.json"),
}
