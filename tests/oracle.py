"""The plain way: transformers and PEFT, one sample at a time, from the source files.

Of the product it takes only the order of the samples and the learning rates.
"""

import json
from pathlib import Path

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from PIL import Image

from raytune_vlm.data.shards import read_rows
from raytune_vlm.models.phi3_vision import Phi3VProcessor


class Oracle:
    def __init__(self, recipe):
        name = recipe["model"]["name"]
        config = json.loads(Path(name, "config.json").read_text())
        self.sees = "vision_config" in config or "clip" in config
        loader = Phi3VProcessor if "clip" in config else tf.AutoProcessor if self.sees else tf.AutoTokenizer
        self.processor = loader.from_pretrained(name)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.model = (tf.AutoModelForImageTextToText if self.sees else tf.AutoModelForCausalLM).from_pretrained(name)
        self.records = {}
        for source in recipe["data"]["train"] + recipe["data"]["validation"]:
            self.folder = Path(source["path"]).parent
            self.records |= {(r := json.loads(line))["id"]: r for line in Path(source["path"]).read_text().splitlines()}

    def add_lora(self, lora, seed=0):
        kinds = torch.nn.Linear | tf.pytorch_utils.Conv1D
        skipped = ("vision", "visual", "connector", "projector", "lm_head")
        targets = [
            n for n, m in self.model.named_modules() if isinstance(m, kinds) and not any(s in n for s in skipped)
        ]
        torch.manual_seed(seed)
        self.model = get_peft_model(
            self.model, LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules=targets)
        )
        return self

    def inputs(self, name, turns=None, prompt=False):
        record = self.records[name]
        text = self.processor.apply_chat_template(
            record["messages"][:turns], add_generation_prompt=prompt, tokenize=False
        )
        images = [Image.open(self.folder / file) for file in record["images"]]
        return self.processor(text=text, return_tensors="pt", **({"images": images} if images else {})).to(
            self.model.device
        )

    def loss(self, name):
        """The summed loss of a sample's answers, and their number of tokens."""
        inputs = self.inputs(name)
        labels = torch.full_like(inputs["input_ids"], -100)
        for turn in range(1, len(self.records[name]["messages"]), 2):
            start = self.inputs(name, turn, prompt=True)["input_ids"].shape[1]
            stop = self.inputs(name, turn + 1)["input_ids"].shape[1] - 1  # without the line break after the end token
            labels[0, start:stop] = inputs["input_ids"][0, start:stop]
        logits = self.model(**inputs).logits[0, :-1].float()
        return torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum"), int((labels >= 0).sum())

    def mean_loss(self, names):
        sums, counts = zip(*map(self.loss, names), strict=True)
        return sum(sums) / sum(counts)

    def answer(self, name, tokens):
        inputs = self.inputs(name, -1, prompt=True)
        turn_end = "<|end|>" if isinstance(self.processor, Phi3VProcessor) else "<|im_end|>"
        ends = self.tokenizer.convert_tokens_to_ids([turn_end, "<|endoftext|>"])
        output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=ends)
        return self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    def train(self, plan, rates, eps, clip=1.0, betas=(0.9, 0.999), decay=0.0):
        """The loss and gradient norm of each step."""
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trainable, eps=eps, betas=betas, weight_decay=decay)
        losses, norms = [], []
        for step, rate in enumerate(rates, 1):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            (loss := self.mean_loss(names_in(plan, step))).backward()
            norms.append(float(torch.nn.utils.clip_grad_norm_(trainable, clip)))
            optimizer.step()
            losses.append(loss.item())
        return losses, norms


def names_in(plan, step):
    return [read_rows(plan.sets[d.source].shards[d.shard].uri, ["id"])[0][d.row].as_py() for d in plan.draws(step)]
