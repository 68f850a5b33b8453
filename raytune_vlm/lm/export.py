"""Writes a trained language model for use elsewhere, and checks what it wrote."""

import gc
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import PIL.Image
import torch
from peft import PeftModel

from raytune_vlm import storage
from raytune_vlm.errors import RecordError, RunError, UserError
from raytune_vlm.lm import vllm
from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn
from raytune_vlm.lm.spec import ModelSpec
from raytune_vlm.lm.template import Template
from raytune_vlm.models.exporting import CPU, TOLERANCE, check_logits, load_written, precision_of, store_as
from raytune_vlm.models.files import find_model
from raytune_vlm.models.loading import load_model, load_processor
from raytune_vlm.models.saving import add_stop_ids
from raytune_vlm.models.settings import Precision


def _probe(spec: ModelSpec) -> Any:
    processor, text = spec.tokeniser.processor, "What does this show? Answer in one word."
    if not spec.family.towers:
        return processor(text, return_tensors="pt", return_token_type_ids=False)
    picture = PIL.Image.radial_gradient("L").resize((256, 64)).convert("RGB")
    return processor(text=processor.image_token + text, images=[picture], return_tensors="pt")


def _samples(sees: bool) -> list[Conversation]:
    question = Turn("user", [*[Image(None)] * sees, Text("What does this show?")])
    answer = Turn("assistant", [Text("A cat.")])
    schema = {"type": "object", "properties": {"area": {"type": "string", "description": "Where."}}, "required": []}
    tool = {"type": "function", "function": {"name": "zoom", "description": "Looks closer.", "parameters": schema}}
    call = {"type": "function", "id": "call00001", "function": {"name": "zoom", "arguments": {"area": "top"}}}
    result = Turn("tool", [Text("Whiskers.")], extras={"tool_call_id": call["id"]})
    rounds = [Turn("system", [Text("Be brief.")]), question, Turn("assistant", [], [call]), result, answer]
    return [Conversation([question, answer]), Conversation(rounds, [tool])]


def check_rendering(processor: Any, template: Template) -> None:
    """Raises RunError unless a saved processor, given no option, words prompts and answers as training did."""
    for sample in _samples(bool(template.image_token)):
        try:
            last = template.render(sample)
        except RecordError:  # nothing like it was trained on
            continue
        messages, options = list(map(template.message, sample.turns)), {"tools": sample.tools or None}
        for one in (*last.earlier, last):
            asked, text = (
                processor.apply_chat_template(messages[:end], add_generation_prompt=ask, tokenize=False, **options)
                for end, ask in ((one.turn, True), (one.turn + 1, False))
            )
            if asked != one.text[: one.prompt_end] or not text.startswith(one.text):
                raise RunError(f"the exported chat template gives {text!r}, where training had {one.text!r}")


def _dequantise(model: Any, original: Any) -> None:
    """An adapter trained over quantised weights belongs with those values, not with the original ones."""
    from peft.utils.integrations import dequantize_module_weight

    for name, module in model.named_modules():
        if type(module).__module__.startswith("bitsandbytes"):
            original.get_submodule(name).weight.data.copy_(dequantize_module_weight(module))


@torch.no_grad()
def export(spec: ModelSpec, trained: Any, weights: str, folder: str, merge: bool) -> float:
    """`spec` starts from the run's weights. Our own `trained` model gives the logits that plain PEFT must repeat."""
    inputs = _probe(spec)
    expected = trained(**inputs).logits
    del trained
    gc.collect()
    unquantised = spec.model.model_copy(update={"quantization": None, "init_from": None})
    if merge and spec.adapter:
        base = load_model(spec.files, unquantised, "fp32", CPU)
        if spec.model.quantization:
            _dequantise(load_model(spec.files, spec.model, "fp32", CPU), base)
        with storage.fetched(weights) as adapter:
            PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(folder)
        del base
    else:
        storage.copy_folder(weights, folder)
    spec.tokeniser.processor.save_pretrained(folder)  # earlier releases saved a template without what they added
    base_files = spec.files.folder(weights=False) if spec.adapter and not merge else None
    add_stop_ids(folder, spec.tokeniser.stop_ids, base_files)
    saved = load_processor(replace(spec.files, name=folder, commit=None), spec.model)
    check_rendering(saved, spec.tokeniser.template)
    if spec.adapter and not merge:
        loaded = PeftModel.from_pretrained(load_model(spec.files, spec.model, "fp32", CPU), folder)
    else:
        loaded = load_written(folder, spec.model)
    # int8 also rounds activations, which no set of plain weights can repeat.
    tolerance = 0.1 if merge and spec.model.quantization == "int8" else TOLERANCE
    return check_logits(loaded.eval()(**inputs).logits, expected, tolerance)


def _precision_of_base(spec: ModelSpec) -> Precision:
    """Of `model.name`, since a run in full saves its weights as it trained them. If that is gone, of those."""
    if spec.files.name != spec.model.name:
        with suppress(UserError):
            return precision_of(find_model(spec.model.model_copy(update={"init_from": None})).config)
    return precision_of(spec.files.config)


def finish(spec: ModelSpec, folder: str, precision: Precision | None) -> list[str]:
    """Rounds a whole model's weights, and returns what the export's user should know."""
    if not os.path.exists(os.path.join(folder, "adapter_config.json")):
        notes = store_as(folder, spec.model, precision or _precision_of_base(spec), _probe(spec))
        return notes + vllm.notes(spec, folder)
    if precision not in (None, "fp32"):
        raise UserError("--dtype: an adapter is kept in fp32, and fits its base in any dtype; add --merge")
    return vllm.notes(spec, folder)
