"""Small GUI data sets, and a reader that shows what the model would get."""

import json
import random

from PIL import Image, ImageDraw

from raytune_vlm.data.plan import Plan
from raytune_vlm.tasks.steps import StepMaker, drawn_sample
from tests.harness import ready_for
from tests.tiny import WORDS

SHORT = {"locate": ["what is", "which of"], "describe": ["the top"], "point": "", "box": "square"}


def screenshot(path, seed=0, size=(112, 84)):
    """Mostly flat, so that its UI graph has large components."""
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    left, top = rng.randrange(size[0] - 20), rng.randrange(size[1] - 20)
    ImageDraw.Draw(image).rectangle((left, top, left + 20, top + 20), tuple(rng.choices(range(200), k=3)))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_showui(folder, name, count):
    rng, records = random.Random(name), []
    for number in range(count):
        screenshot(folder / f"images/{name}-{number}.png", f"{name}{number}", rng.choice([(112, 84), (84, 112)]))
        corners = [(rng.randrange(70) / 100, rng.randrange(70) / 100) for _ in range(rng.randint(1, 4))]
        elements = [{"instruction": rng.choice(WORDS), "bbox": [x, y, x + 0.2, y + 0.2]} for x, y in corners]
        records.append({"id": f"{name}-{number}", "img_url": f"{name}-{number}.png", "element": elements})
    (folder / "metadata").mkdir(exist_ok=True)
    (folder / f"metadata/{name}.json").write_text(json.dumps(records))
    return {"path": str(folder / f"metadata/{name}.json"), "format": "showui"}


def steps_of(ready, training, split="train", budget=4096):
    plan = ready.plan() if training else Plan.once(ready.sets[split], 1000)
    return [StepMaker(ready.task, plan, 0, 1, budget, training)(n) for n in range(1, plan.steps + 1)]


def shown(ready, training=False):
    """Each sample's reference, its `text` with ▣ for an image, and the part of it that is `learned`."""
    decode, found = ready.task.tokeniser.tokenizer.decode, []
    for step in steps_of(ready, training):
        texts = {}
        for batch in step.batches:
            ids, paths, start = batch.arrays["ids"].ravel(), batch.arrays["paths"], 0
            for member, length in zip(batch.members, batch.info["lengths"], strict=True):
                text = decode(ids[paths[start : start + length]]).replace("<|endoftext|>", "")
                texts[member], start = text.replace("<|vision_start|><|vision_end|>", "▣"), start + length
        learned = [decode(batch.arrays["label_ids"]) for batch in step.batches]
        found += [sample | {"text": texts[at], "learned": "".join(learned)} for at, sample in enumerate(step.samples)]
    return found


def read(model, source, *overrides):
    cache = f"{source['path']}.cache" if "cache" not in source else source.pop("cache")
    recipe = {"task": "gui", "model": {"name": model}, "data": {"train": [source], "cache": cache, "max_rejected": 1}}
    return ready_for(recipe, *overrides)


def first_samples(ready):
    """The first sample of each training step."""
    plan = ready.plan()
    return [drawn_sample(plan, plan.draws(step)[0], step) for step in range(1, plan.steps + 1)]
