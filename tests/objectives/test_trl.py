"""Losses and gradients equal those of TRL's trainers, which are given our weights before each update, and our rollouts.

A step is the whole file, and one micro-batch on both sides.
"""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers as tf
import trl
from datasets import Dataset, Image, List
from peft import LoraConfig
from pytest import approx
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from raytune_vlm.data.shards import read_rows
from raytune_vlm.training.journal import read_metrics
from tests import tiny
from tests.harness import make_loop, ready_for

pytestmark = pytest.mark.slow

STEPS, ROLLOUTS, NEW_TOKENS, END = 3, 4, 6, "<|im_end|>"
TEXT, SMOLVLM, QWEN = (f"objectives.test_trl.{name}" for name in ("llama", "smolvlm", "qwen2vl"))
TALK = [  # a prompt, a better answer and a worse one
    ("what colour is the square", "red", "the square is green"),
    ("which shape is left of the circle", "a blue square", "no"),
    ("is the circle red", "yes the circle is red", "no blue"),
    ("what is top right", "a red circle", "a red square"),
    ("which colour", "green", "left of the top in a circle"),
]


def closed(model, processor):
    """With nothing after a turn's end token, TRL's answers have our tokens. The model often writes that token."""
    processor.chat_template = processor.chat_template.replace(f"{END}\n", END)
    words = getattr(processor, "tokenizer", processor)
    words.eos_token = END
    head, model.config.tie_word_embeddings = model.get_output_embeddings(), False
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    head.weight.data[words.eos_token_id] = 1.05 * torch.eye(head.in_features)[0]
    model.get_input_embeddings().weight.data[:, 0] += 6
    return model, processor


def llama():
    return closed(*tiny.llama())


def smolvlm():
    return closed(*tiny.smolvlm())


def qwen2vl():
    return closed(*tiny.qwen2vl())


def records(layout, folder, images):
    for at, (prompt, *answers) in enumerate(TALK):
        chosen, rejected = ([{"role": "assistant", "content": text}] for text in answers)
        own = {
            "preference": {"chosen": chosen, "rejected": rejected},
            "kto": {"completion": rejected if at == 1 else chosen, "label": at != 1},
            "prompts": {"place": at},
        }[layout]
        if images:
            tiny.picture(folder / f"{at}.png", at)
            own["images"] = [str(folder / f"{at}.png")]
        yield {"prompt": [{"role": "user", "content": prompt}], **own}


def lora_of(model):
    return {name[name.index("layers.") :]: one for name, one in model.named_parameters() if one.requires_grad}


def gradients_of(model):
    return {name: one.grad.clone() for name, one in lora_of(model).items()}


class Follower(tf.TrainerCallback):
    def __init__(self, weights):
        self.weights, self.gradients = weights, []

    def on_step_begin(self, args, state, control, model, **_):
        for name, one in lora_of(model).items():
            one.data.copy_(self.weights[state.global_step][name])

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(gradients_of(model))


@dataclass
class Both:
    """One model and one file."""

    recipe: dict
    records: list

    def train(self, objective):
        loop = make_loop(self.recipe | {"objective": objective})
        self.weights, self.gradients, model = [], [], loop.engine.model

        def note(*_):
            self.weights.append({name: one.detach().clone() for name, one in lora_of(model).items()})
            self.gradients.append(gradients_of(model))

        loop.engine.optimizer.register_step_pre_hook(note)
        loop.fit()
        self.lines = read_metrics(loop.run)

    def trainer(self, kind, config, order=None, parts=None, **options):
        name, data = self.recipe["model"]["name"], Dataset.from_list(self.records).select(order or range(len(TALK)))
        sees = "images" in data.column_names
        plain = {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "max_grad_norm": 0}
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        return kind(
            model=(tf.AutoModelForImageTextToText if sees else tf.AutoModelForCausalLM).from_pretrained(name),
            args=config(self.recipe["output"], **plain | quiet | {"per_device_train_batch_size": len(TALK)} | options),
            train_dataset=data.cast_column("images", List(Image())) if sees else data,
            processing_class=(tf.AutoProcessor if sees else tf.AutoTokenizer).from_pretrained(
                name, padding_side="left"
            ),
            peft_config=LoraConfig(r=4, lora_alpha=8, target_modules=r"(?!.*(vis|connector)).*_proj"),
            **parts or {},
        )

    def assert_equal(self, kind, config, figures, **options):
        """`figures` has TRL's name for each of ours that is compared, beside the loss."""
        trainer = self.trainer(kind, config, max_steps=len(self.weights), **options)
        trainer.add_callback(follower := Follower(self.weights))
        trainer.train()
        for ours, theirs in ({"loss": "loss"} | figures).items():
            by_step = np.reshape([line[theirs] for line in trainer.state.log_history if theirs in line], (STEPS, -1))
            assert self.curve(ours) == approx(by_step.mean(1), abs=1e-5), ours
        torch.testing.assert_close(self.gradients, follower.gradients, atol=1e-5, rtol=0)
        assert np.median([max(one.abs().max() for one in update.values()) for update in self.gradients]) > 5e-3
        return trainer.state.log_history

    def curve(self, key):
        return [line[key] for line in self.lines]


@pytest.fixture
def both(recipe_for, tmp_path):
    def make(kind, layout):
        recipe, file = recipe_for(kind), tmp_path / "train.jsonl"
        rows = list(records(layout, tmp_path, "vl" in kind))
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe["data"] |= {"train": [{"path": str(file), "format": layout}], "validation": []}
        recipe["train"] |= {"epochs": STEPS, "global_batch_size": len(TALK), "lr": 1e-2, "max_grad_norm": 0}
        return Both(recipe | {"scale": {"zero": 0, "micro_batch_tokens": 4096}, "output": str(tmp_path / "run")}, rows)

    return make


REWARDS = {"reward_chosen": "rewards/chosen", "reward_rejected": "rewards/rejected", "reward_margin": "rewards/margins"}
ROBUST = {"loss_type": "robust", "label_smoothing": 0.2}
DPO = {
    "sigmoid": (TEXT, {}, {}),
    "robust": (TEXT, ROBUST, ROBUST),
    "ipo": (TEXT, {"loss_type": "ipo"}, {"loss_type": "ipo"}),
    "sft": (TEXT, {"sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    "smolvlm": (SMOLVLM, {}, {}),
    "qwen2vl": (QWEN, {}, {}),
}


@pytest.mark.parametrize(("kind", "ours", "theirs"), DPO.values(), ids=DPO)
def test_dpo(both, kind, ours, theirs):
    pair = both(kind, "preference")
    pair.train({"name": "dpo", "beta": 0.4, **ours})
    pair.assert_equal(trl.DPOTrainer, trl.DPOConfig, REWARDS, beta=0.4, **theirs)
    assert pair.curve("reward_margin")[-1] > 0.1


@pytest.mark.parametrize(("smoothing", "supervised"), [(0.0, 0.0), (0.2, 0.5)])
def test_simpo(both, smoothing, supervised):
    pair, alike = both(TEXT, "preference"), {"beta": 2.0, "label_smoothing": smoothing}
    pair.train({"name": "simpo", "gamma": 0.7, "sft_weight": supervised, **alike})
    figures = REWARDS | {"reward_accuracy": "rewards/accuracies"}
    pair.assert_equal(CPOTrainer, CPOConfig, figures, loss_type="simpo", simpo_gamma=0.7, cpo_alpha=supervised, **alike)


class OrpoOnAnswers(ORPOTrainer):
    """Its likelihood term is that of TRL's CPO, which masks the prompt."""

    cpo_alpha, loss_type, pad_token_id = 1, "simpo", 0

    def concatenated_forward(self, model, batch):
        return *super().concatenated_forward(model, batch)[:4], CPOTrainer.concatenated_forward(self, model, batch)[4]


def test_orpo(both):
    pair = both(TEXT, "preference")
    pair.train({"name": "orpo", "beta": 0.4})
    logged = pair.assert_equal(OrpoOnAnswers, ORPOConfig, REWARDS | {"loss_nll": "nll_loss"}, beta=0.4)
    assert pair.curve("loss_orpo") == approx([-0.4 * line["log_odds_ratio"] for line in logged[:STEPS]], abs=1e-5)


@pytest.mark.parametrize("kind", [TEXT, SMOLVLM], ids=["text", "smolvlm"])
def test_kto(both, kind):
    pair, options = both(kind, "kto"), {"beta": 0.4, "desirable_weight": 1.5, "undesirable_weight": 2.0}
    pair.train({"name": "kto", **options})
    shuffled = Dataset.from_dict({"at": range(len(TALK))}).shuffle(seed=0)["at"][:]
    order = np.argsort(shuffled).tolist() if kind == TEXT else None  # undoes TRL's shuffle, so that the partners agree
    pair.assert_equal(trl.KTOTrainer, trl.KTOConfig, REWARDS | {"kl": "kl"}, order=order, seed=0, **options)
    assert pair.curve("kl")[-1] > 0.1


DRAWN = {}


def varied(completion_ids, place, trainer_state, **_):
    """The first prompt's rollouts tie. One of the second's gets no reward at all."""
    DRAWN.setdefault((trainer_state.global_step, place[0]), completion_ids)
    paid = [sum(ids) % 7 + len(ids) if at else 1 for ids, at in zip(completion_ids, place, strict=True)]
    return [None if (at, row % ROLLOUTS) == (1, 0) else paid[row] for row, at in enumerate(place)]


def partial(completion_ids, place, **_):
    return [ids[0] % 3 if at > 2 else None for ids, at in zip(completion_ids, place, strict=True)]


class Replaying(trl.GRPOTrainer):
    def _generate_single_turn(self, *_):
        step = self.state.global_step // self.num_iterations
        return [list(ids) for at in range(len(TALK)) for ids in self.drawn[step, at]], None, None


CLIPPING = {"updates": 2, "epsilon": 0.01, "epsilon_high": 0.02}
GRPO = {
    "dapo": (TEXT, {}),
    "grpo": (TEXT, {"loss_type": "grpo", "scale_rewards": "batch", "mask_truncated": True}),
    "dr_grpo": (TEXT, {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated": True}),
    "kl": (TEXT, {"beta": 0.5, "temperature": 1.1, "mask_truncated": True}),
    "clipping": (TEXT, CLIPPING),
    "sequence": (TEXT, CLIPPING | {"importance_sampling_level": "sequence", "beta": 0.5}),
    "smolvlm": (SMOLVLM, CLIPPING | {"beta": 0.5}),
    "qwen2vl": (QWEN, {"temperature": 0.9}),
}
RENAMED = {"updates": "num_iterations", "mask_truncated": "mask_truncated_completions"}


@pytest.mark.parametrize(("kind", "options"), GRPO.values(), ids=GRPO)
def test_grpo(both, kind, options, monkeypatch):
    pair, rewards = both(kind, "prompts"), [f"{__name__}:varied", {"function": f"{__name__}:partial", "weight": 0.5}]
    DRAWN.clear()
    pair.train({"name": "grpo", "rollouts": ROLLOUTS, "max_new_tokens": NEW_TOKENS, "rewards": rewards, **options})
    monkeypatch.setattr(Replaying, "drawn", dict(DRAWN), raising=False)
    figures = {"reward": "reward", "truncated": "completions/clipped_ratio"}
    figures |= {"kl": "kl"} if "beta" in options else {}
    by_token = "updates" in options and "importance_sampling_level" not in options  # else TRL counts rollouts
    figures |= {"clipped": "clip_ratio/region_mean"} if by_token else {}
    logged = pair.assert_equal(
        Replaying,
        trl.GRPOConfig,
        figures,
        parts={"reward_funcs": [varied, partial]},
        reward_weights=[1, 0.5],
        num_generations=ROLLOUTS,
        per_device_train_batch_size=len(TALK) * ROLLOUTS,
        max_completion_length=NEW_TOKENS,
        shuffle_dataset=False,
        **{RENAMED.get(key, key): value for key, value in options.items()},
    )
    assert 0 < min(pair.curve("zero_spread")) < 1
    assert "mask_truncated" not in options or 0.1 < np.mean(pair.curve("truncated")) < 0.9
    assert "beta" not in options or pair.curve("kl")[-1] > 1e-3
    for side in ("low", "high") if "updates" in options else ():
        assert max(line.get(f"clip_ratio/{side}_mean", 0) for line in logged) > 0


def test_trl_also_trains_what_the_template_puts_after_the_end_token(both):
    pair = both("llama", "preference")
    row = read_rows(ready_for(pair.recipe, "objective=dpo").sets["train"][0].shards[0].uri).to_pylist()[0]
    dpo = pair.trainer(trl.DPOTrainer, trl.DPOConfig)
    simpo, words = pair.trainer(CPOTrainer, CPOConfig, loss_type="simpo"), dpo.processing_class
    assert words.decode(np.compress(row["labelled"], row["tokens"])) == f"red{END}"
    assert dpo.train_dataset[0]["prompt_ids"] == row["tokens"][: row["prompt_length"]]
    assert words.decode(dpo.train_dataset[0]["chosen_ids"]) == f"red{END}\n"
    assert (
        words.decode(simpo.train_dataset[0]["chosen_labels"][row["prompt_length"] :]) == f"red{END}\n{words.eos_token}"
    )
