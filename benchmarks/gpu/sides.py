"""The two things compared, on the same tokens and pixels: the product's runtime, and plain transformers with PEFT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image

from raytune_vlm.data.batches import Arrays, Batch, Sample
from raytune_vlm.lm.collate import Collator
from raytune_vlm.lm.encoder import FrozenEncoder
from raytune_vlm.lm.packed import PackedModel
from raytune_vlm.models.loading import DTYPES, load_processor
from raytune_vlm.tasks.language_model import LanguageTaskModel

QUESTIONS, ASKED, ANSWERED = 8, 16, 14  # questions about a screenshot, and tokens in each and in its answer
_NOT_LANGUAGE = ("vision", "visual", "connector", "projector", "lm_head")


@dataclass(frozen=True)
class Question:
    screenshot: int
    prefix: dict[str, torch.Tensor]  # the processor's output for the turn that shows it
    asked: list[int]
    answer: list[int]

    @property
    def ids(self) -> list[int]:
        return [*self.prefix["input_ids"][0].tolist(), *self.asked, *self.answer]


def make_questions(spec: Any, screenshots: int, size: tuple[int, int], ragged: bool = False) -> list[Question]:
    """Random tokens. Unless `ragged` they are equally long, which spares the plain loop any padding or mask."""
    processor, rng, questions = load_processor(spec.files, spec.model), np.random.default_rng(0), []

    def tokens(count: int) -> list[int]:
        return rng.integers(20, 300, rng.integers(2, count) if ragged else count).tolist()

    for number in range(screenshots):
        prefix = {"input_ids": torch.from_numpy(rng.integers(20, 300, (1, 100)))}
        if spec.family.towers:
            turn = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
            image = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize(size)
            prefix = dict(processor(text=turn, images=[image], return_tensors="pt"))
        questions += [Question(number, prefix, tokens(ASKED), tokens(ANSWERED)) for _ in range(QUESTIONS)]
    return questions


def update(optimizer: Any) -> None:
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def optimizer_for(model: Any) -> Any:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, 1e-4, fused=not trainable[0].is_meta)


class Plain:
    def __init__(self, spec: Any, device: torch.device, precision: str) -> None:
        loader = transformers.AutoModelForImageTextToText if spec.family.towers else transformers.AutoModelForCausalLM
        options = {"dtype": DTYPES[precision], "use_kernels": False, "trust_remote_code": False}
        self.net, self.device = loader.from_pretrained(spec.files.folder(weights=True), **options).to(device), device
        linears = (name for name, module in self.net.named_modules() if isinstance(module, torch.nn.Linear))
        targets = [name for name in linears if not any(word in name for word in _NOT_LANGUAGE)]
        lora = LoraConfig(r=spec.lora.rank, lora_alpha=spec.lora.alpha, target_modules=targets)
        inject_adapter_in_model(lora, self.net.requires_grad_(False)).train()

    def inputs(self, questions: Sequence[Question], answered: bool = True) -> dict[str, torch.Tensor]:
        """Of equally long questions."""
        rows = []
        for one in questions:
            shown, ids = (
                one.prefix["input_ids"].shape,
                torch.tensor([one.ids[: None if answered else -len(one.answer)]]),
            )
            row = {
                name: torch.nn.functional.pad(value, (0, ids.shape[1] - shown[1])) if value.shape == shown else value
                for name, value in one.prefix.items()
            }
            labels = {"labels": torch.tensor([[-100] * (ids.shape[1] - len(one.answer)) + one.answer])}
            rows.append(row | {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | (labels if answered else {}))
        joined = {name: torch.cat([row[name] for row in rows]).to(self.device) for name in rows[0]}
        return {
            name: value.to(self.net.dtype) if value.is_floating_point() else value for name, value in joined.items()
        }


class Ours:
    """`spec` is a `ModelSpec`, or a `BareSpec`."""

    def __init__(self, spec: Any, device: torch.device, precision: str) -> None:
        self.spec = spec
        self.placement: Any = SimpleNamespace(device=device, precision=precision, sharded=False, checkpointing=False)

    def pixels(self, questions: Sequence[Question]) -> dict[str, Arrays]:
        names = self.spec.family.pixel_inputs
        return {str(one.screenshot): {name: one.prefix[name].numpy() for name in names} for one in questions if names}

    def encoder(self) -> FrozenEncoder:
        return FrozenEncoder(self.spec, self.placement)

    def model(self) -> LanguageTaskModel:
        model = LanguageTaskModel(PackedModel(self.spec, self.placement), lambda folder: None)
        return model.to(self.placement.device).train()

    def collate(self, questions: Sequence[Question], budget: int, features: Callable[[str], Any] | None) -> list[Batch]:
        """Without `features`, the tower runs in each batch."""
        family, fast, config, samples = self.spec.family, self.spec.fast, self.spec.files.config, []
        for one in questions:
            ids = np.array(one.ids)
            ids[ids == config.get("image_token_id", config.get("image_token_index"))] = -1
            row = {
                "tokens": ids.tolist(),
                "labelled": np.arange(len(ids)) >= len(ids) - len(one.answer),
                "prompt_length": len(ids) - len(one.answer),
                "images": [str(one.screenshot)] if family.towers else [],
                "grids": [family.grid(one.prefix, int((ids < 0).sum()))] if family.towers else [],
                "group": one.screenshot,
            }
            samples.append(Sample(row, (), str.encode, features))
        pixels, padded = self.pixels(questions), not (fast.shared_prefix or fast.packing)
        return Collator(family, lambda key: pixels[key.decode()], fast.shared_prefix, fast.packing, padded)(
            samples, budget
        )
