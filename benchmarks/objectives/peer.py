"""Times TRL's DPOTrainer or GRPOTrainer on part of a file: WORKLOAD FILE MICRO_BATCH RECORDS."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from datasets import Dataset, Image, List
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.objectives.workloads import LR, ROLLOUTS, WORK, Record, Workload, likeness
from benchmarks.peer_trl import Clock
from benchmarks.workloads import ALPHA, RANK, TARGETS


def load(name: str, images: bool) -> tuple[Any, Any]:
    if images:
        processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), processor
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


def trainer_of(work: Workload, images: bool, micro_batch: int, folder: str, **parts: Any) -> Any:
    rows = min(work.batch_size, len(parts["train_dataset"])) * (ROLLOUTS if work.new_tokens else 1)
    options = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "num_train_epochs": 1,
        "learning_rate": LR,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1,
    }
    parts["peft_config"] = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS)
    if work.new_tokens:
        config = GRPOConfig(folder, num_generations=ROLLOUTS, max_completion_length=work.new_tokens, **options)
        return GRPOTrainer(reward_funcs=likeness, args=config, **parts)
    return DPOTrainer(args=DPOConfig(folder, max_length=None, precompute_ref_log_probs=not images, **options), **parts)


def main(name: str, file: Path, micro_batch: int, count: int) -> None:
    work, records = WORK[name], [json.loads(line) for line in file.read_text().splitlines()]
    chosen = random.Random(0).sample(records, min(count, len(records)))
    data, images = Dataset.from_list(chosen), "images" in chosen[0]
    data = data.cast_column("images", List(Image())) if images else data
    (model, processor), clock = load(work.model, images), Clock()
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        parts = {"model": model, "processing_class": processor, "train_dataset": data, "callbacks": [clock]}
        trainer = trainer_of(work, images, micro_batch, folder, **parts)
        trainer.train()
    precomputes = not (images or work.new_tokens)

    def size(some: list[Record]) -> int:
        """Pairs of text differ much in length, so they are scaled by their tokens."""
        if not precomputes:
            return len(some)
        chats = [one["prompt"] + one[side] for one in some for side in ("chosen", "rejected")]
        return sum(map(len, processor.apply_chat_template(chats, return_dict=False)))

    once, epoch = (clock.times[0] - started) * precomputes, clock.times[-1] - clock.times[0]
    figures = {"timed": once + epoch, "scaled": (once + work.epochs * epoch) * size(records) / size(chosen)}
    if work.new_tokens:
        figures["rollout_tokens"] = fmean(line["completions/mean_length"] for line in trainer.state.log_history[:-1])
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
