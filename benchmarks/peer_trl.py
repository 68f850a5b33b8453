"""Times TRL's SFTTrainer on part of a workload: python -m benchmarks.peer_trl WORKLOAD SETTING STEPS."""

import json
import random
import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from datasets import Dataset, Image, List
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.workloads import ALPHA, BATCH_SIZE, LR, RANK, TARGETS, WORKLOADS

# A step is always BATCH_SIZE samples. TRL's packing is correct only with FlashAttention, which a CPU lacks.
SETTINGS: dict[str, dict[str, Any]] = {
    **{f"micro-{size}": {"per_device_train_batch_size": size} for size in (1, 2, 4, 8, 16)},
    **{
        f"by-length-{size}": {"per_device_train_batch_size": size, "train_sampling_strategy": "group_by_length"}
        for size in (2, 4)
    },
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.time())

    on_step_end = on_train_begin


def main(name: str, setting: str, steps: int) -> None:
    workload = WORKLOADS[name]
    everything = workload.examples()
    chosen = random.Random(0).sample(everything, min(steps * BATCH_SIZE, len(everything)))
    rows = [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
            **({"images": [str(image)]} if image else {}),
        }
        for question, answer, image in chosen
    ]
    data = Dataset.from_list(rows)
    if workload.images:
        data = data.cast_column("images", List(Image()))
        processor = transformers.AutoProcessor.from_pretrained(workload.model, do_image_splitting=False)
        model = transformers.AutoModelForImageTextToText.from_pretrained(workload.model, dtype=torch.float32)
    else:
        processor = transformers.AutoTokenizer.from_pretrained(workload.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    options, clock = SETTINGS[setting], Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            num_train_epochs=1,
            learning_rate=LR,
            gradient_accumulation_steps=BATCH_SIZE // options["per_device_train_batch_size"],
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            max_length=None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS)
        SFTTrainer(
            model, config, train_dataset=data, processing_class=processor, peft_config=lora, callbacks=[clock]
        ).train()
    seconds = clock.times[-1] - clock.times[0]
    if not workload.images:  # lengths vary, so scale the part to the whole by its tokens

        def mean_tokens(examples: list[Any]) -> float:
            chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a, _ in examples]
            return sum(map(len, processor.apply_chat_template(chats, return_dict=False))) / len(chats)

        seconds *= mean_tokens(everything) / mean_tokens(chosen)
    print(json.dumps({"seconds_per_sample": seconds / len(chosen), "step_1": clock.times[:2]}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
