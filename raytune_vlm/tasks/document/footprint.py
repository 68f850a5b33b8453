"""Counts what a Cream asks of memory, from modules without weights."""

from typing import Any, NamedTuple

from raytune_vlm.models import loading, tuning
from raytune_vlm.models.families import family_of
from raytune_vlm.models.footprint import Activations, Footprint, cached_in_decoder, count, in_decoder_layer
from raytune_vlm.models.settings import LoraSettings
from raytune_vlm.tasks.document.assemble import choose_parts, select_lora, skeleton
from raytune_vlm.tasks.document.blueprint import Blueprint


class _Stack(NamedTuple):
    tokens: int  # of the largest sample
    layers: int  # that keep their activations: none, if no gradient passes through them
    width: int
    in_layer: int


def _activations(plan: Blueprint, llm: Any, label_logits: bool) -> Activations:
    """A token passes through only one stack, so this is the mean over the tokens of the largest sample."""
    config, text = plan.config, plan.config["text"]
    width, stacks = text["d_model"], []
    if plan.sees:
        vision, hidden = config["vision"], config["vision"]["hidden_size"]
        inner = vision.get("intermediate_size") or 4 * hidden
        layers = vision["num_hidden_layers"] * ("vision" not in plan.frozen)
        stacks.append(_Stack(config["max_patches"], layers, hidden, 10 * hidden + 2 * inner))
    if plan.reads:
        layers = config["aux_layers"] * ("aux" not in plan.frozen)
        stacks.append(_Stack(config["max_ocr_tokens"], layers, width, 10 * width + 2 * text["encoder_ffn_dim"]))
    # The page's tokens are the keys and values of every decoder layer.
    elsewhere = sum(stack.tokens for stack in stacks) * (2 + 2 * config["decoder_layers"]) * width
    stacks.append(_Stack(plan.text_limit, config["decoder_layers"], width, 15 * width + 2 * text["decoder_ffn_dim"]))
    vocabulary = text["vocab_size"]
    if llm:
        own, vocabulary = llm.config, llm.config.vocab_size
        stacks.append(_Stack(plan.text_limit, own.num_hidden_layers, own.hidden_size, in_decoder_layer(own)))
    elsewhere += 3 * vocabulary * (config["max_text_tokens"] if label_logits else plan.text_limit)
    tokens, depth = sum(stack.tokens for stack in stacks), max(stack.layers for stack in stacks)
    return Activations(
        layers=depth,
        width=sum(stack.tokens * stack.layers * stack.width for stack in stacks) // (tokens * depth),
        in_layer=sum(stack.tokens * stack.layers * stack.in_layer for stack in stacks) // (tokens * depth),
        elsewhere=elsewhere // tokens,
        passing=max(stack.in_layer for stack in stacks) // 2,
        cached=2 * config["decoder_layers"] * width + (cached_in_decoder(llm.config) if llm else 0),
        per_answer=vocabulary,
    )


def footprint(plan: Blueprint, lora: LoraSettings, label_logits: bool) -> Footprint:
    cream, llm, quantised = skeleton(plan), None, 0
    choose_parts(cream, plan)
    parameters = list(cream.parameters())
    if plan.llm:
        llm = loading.load_skeleton(plan.llm, plan.llm_settings)
        if plan.llm_settings.quantization:
            quantised = loading.count_quantisable(llm, family_of(plan.llm.config))
        tuning.apply(llm, select_lora(llm, plan, lora), lora)
        parameters += llm.parameters()
    return Footprint(*count(parameters), _activations(plan, llm, label_logits), quantised)
