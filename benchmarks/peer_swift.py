"""Times ms-swift on alpaca: python benchmarks/peer_swift.py PYTHON DATA [its options, such as --packing true].

PYTHON is that of an environment of its own, because ms-swift needs older releases of transformers and PEFT.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def main(python: str, data: str, *more: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = (
            "--model HuggingFaceTB/SmolLM2-135M-Instruct --use_hf true --model_type llama --template chatml "
            "--tuner_type lora --lora_rank 8 --lora_alpha 16 --lora_dropout 0 --target_modules all-linear "
            "--torch_dtype float32 --bf16 false --fp16 false --use_cpu true --gradient_checkpointing false "
            "--per_device_train_batch_size 1 --gradient_accumulation_steps 16 --num_train_epochs 1 "
            "--learning_rate 5e-4 --save_strategy no --report_to none --check_model false --dataloader_num_workers 0"
        )
        system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as the model's template adds
        command = [python, "-m", "swift.cli.sft", *options.split(), "--system", system, "--dataset", data]
        subprocess.run([*command, "--output_dir", folder, *more], check=True, stdout=sys.stderr, env=os.environ)
        lines = map(json.loads, next(Path(folder).rglob("logging.jsonl")).read_text().splitlines())
        seconds = next(line["train_runtime"] for line in lines if "train_runtime" in line)
    print(json.dumps({"seconds_per_sample": seconds / len(json.loads(Path(data).read_text()))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
