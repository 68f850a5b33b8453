import json
import random
from pathlib import Path

import pytest

from tests.tiny import WORDS

GRPO = {"name": "grpo", "rollouts": 4, "max_new_tokens": 5, "rewards": ["tests.objectives.conftest:vowels"]}
OBJECTIVES = {
    "dpo": {"name": "dpo", "beta": 0.5, "sft_weight": 0.2},
    "orpo": {"name": "orpo"},
    "kto": {"name": "kto", "beta": 0.5},
    "grpo": GRPO,
    "grpo-kl": GRPO | {"beta": 0.1, "updates": 2, "temperature": 0.8, "epsilon": 0.05},
}


def vowels(completions, **_):
    return [sum(map(one[0]["content"].count, "aeiou")) for one in completions]


def with_feedback(source, kind):
    """Of a `messages` source. Some prompts come twice, with other answers."""
    path, rng, records = Path(source["path"]), random.Random(0), []
    for record in map(json.loads, path.read_text().splitlines()):
        *prompt, answer = record.pop("messages")
        for again in range(1 + (len(records) % 6 == 0)):
            other = {"role": "assistant", "content": " ".join(["no", "no", *rng.choices(WORDS, k=rng.randint(1, 5))])}
            good = rng.random() < 0.5
            sides = {"chosen": [answer], "rejected": [other]}
            labelled = {"completion": [answer if good else other], "label": good}
            own = {"id": record["id"] + "b" * again, "prompt": prompt}
            records.append(record | own | (sides if kind == "preference" else labelled))
    if not (file := path.with_suffix(f".{kind}.jsonl")).exists():
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"path": str(file), "format": kind}


@pytest.fixture(scope="session")
def recipe_of(recipe_for):
    """Four steps of an objective, named as in OBJECTIVES or given whole."""

    def make(objective, kind="smolvlm"):
        recipe, objective = recipe_for(kind), OBJECTIVES[objective] if isinstance(objective, str) else objective
        feedback = {"kto": "kto", "grpo": None}.get(objective["name"], "preference")
        for split in ("train", "validation") if feedback else ():
            recipe["data"][split] = [with_feedback(recipe["data"][split][0], feedback)]
        recipe["train"] |= {"global_batch_size": 14, "lr": 2e-2}
        return recipe | {"objective": objective}

    return make


def chained(recipe_of, last):
    """Three steps of supervised tuning, and then three of DPO or GRPO."""
    answers, pairs = recipe_of("grpo", "llama"), recipe_of("dpo", "llama")
    pairs["data"]["train"] = [one["data"]["train"][0] | {"name": n} for n, one in (("a", answers), ("p", pairs))]
    pairs["data"]["validation"] = (pairs if last["name"] == "dpo" else answers)["data"]["validation"]
    second = {"sources": ["p" if last["name"] == "dpo" else "a"], "objective": last}
    pairs["train"] |= {"max_steps": 3, "phases": [{"sources": ["a"]}, second], "checkpoint_every": 1, "ema": 0.5}
    return pairs | {"objective": "sft"}
