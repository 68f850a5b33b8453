"""The Predictor against transformers' batched `generate`: SmolVLM-256M on VQA-RAD, greedy, one tile, one thread.

Both sides start from the image files and end with tokens. Loading the weights is not timed.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import raytune_vlm
from benchmarks.measure import describe_machine, report
from benchmarks.workloads import BATCH_SIZE, WORKLOADS
from raytune_vlm.inference import Prompt

WORKLOAD = WORKLOADS["vqa-rad"]
Side = Callable[[Sequence[Prompt]], list[list[int]]]


def theirs(recipe: dict[str, Any], ends: list[int]) -> Side:
    processor = transformers.AutoProcessor.from_pretrained(WORKLOAD.model, **recipe["model"]["processor"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        WORKLOAD.model, dtype=torch.float32, use_kernels=False
    )

    def batch(prompts: Sequence[Prompt]) -> list[list[int]]:
        turns = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": p.text}]}] for p in prompts]
        texts = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        images = [[Image.open(one.images[0]).convert("RGB")] for one in prompts]
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
        output = model.generate(**inputs, **recipe["eval"], do_sample=False, eos_token_id=ends)
        rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]

    return lambda prompts: [
        row for at in range(0, len(prompts), BATCH_SIZE) for row in batch(prompts[at : at + BATCH_SIZE])
    ]


def compare(name: str, prompts: Sequence[Prompt], sides: dict[str, Side]) -> None:
    seconds, answers = {}, {}
    for side, answer in sides.items():
        started = time.process_time()
        answers[side] = answer(prompts)
        seconds[side] = time.process_time() - started
    figures = {"questions": len(prompts), "images": len({one.images[0] for one in prompts}), "cpu_seconds": seconds}
    same = sum(ours == other for ours, other in zip(*answers.values(), strict=True))
    report(name, figures | {"ratio": seconds["transformers"] / seconds["ours"], "same_tokens": same})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=6, help="how many, spread evenly over the data set")
    count = parser.parse_args().images
    torch.set_num_threads(1)
    describe_machine()
    by_image: dict[Any, list[Prompt]] = {}
    for question, _, image in WORKLOAD.examples():
        by_image.setdefault(image, []).append(Prompt(question, [str(image)]))
    groups = list(by_image.values())
    report("data set", {"questions": sum(map(len, groups)), "images": len(groups)})
    chosen = groups[:: max(len(groups) // count, 1)][:count]
    recipe = WORKLOAD.recipe(Path("unused"), epochs=1)
    predictor: Any = raytune_vlm.load_predictor(recipe, ["scale.device=cpu"])

    def ours(prompts: Sequence[Prompt]) -> list[list[int]]:
        predictor.task.tokeniser.expansion.cache_clear()  # or the second comparison would know the images' sizes
        return [list(one.completions[0].token_ids) for one in predictor.predict(prompts)]

    sides = {"ours": ours, "transformers": theirs(recipe, predictor.model.lm.stop_ids)}
    for warm_up in sides.values():
        warm_up(groups[-1][:1])
    compare("every question", [one for group in chosen for one in group], sides)
    compare("one question an image", [group[0] for group in chosen], sides)


if __name__ == "__main__":
    main()
