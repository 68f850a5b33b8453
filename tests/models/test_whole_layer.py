"""Fused Llama and Qwen2 layers, against transformers' own with PEFT."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from peft import LoraConfig, inject_adapter_in_model

from raytune_vlm.lm.packed import Layout
from raytune_vlm.models import attention, whole_layer
from tests.tiny import TEXT

WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize("tokens", [9, 60])
@pytest.mark.parametrize(
    ("config", "targets"),
    [
        (tf.LlamaConfig(**TEXT, head_dim=16, attention_bias=True, mlp_bias=True), "all-linear"),
        (tf.LlamaConfig(**TEXT), ["v_proj", "up_proj"]),
        (tf.LlamaConfig(**TEXT), ["down_proj"]),
        (tf.Qwen2Config(**TEXT, **WINDOW), "all-linear"),
    ],
)
def test_states_and_gradients_are_the_same(config, targets, tokens):
    torch.manual_seed(0)
    stock = tf.AutoModel.from_config(copy.deepcopy(config))
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    lora = LoraConfig(r=3, lora_alpha=5, target_modules=targets, rank_pattern={"v_proj": 2}, init_lora_weights=False)
    fused = copy.deepcopy(inject_adapter_in_model(lora, stock))
    whole_layer.fuse_layers(fused)
    fused.config._attn_implementation = attention.NAME
    for layer in fused.layers:
        layer.self_attn.forward = layer.mlp.forward = None  # so that it cannot fall back on them
    layout = Layout(attention.Blocks([np.arange(tokens)], [0], torch.device("cpu"), torch.float32, False), None)
    ids, slope = torch.randint(384, (1, tokens)), torch.randn(1, tokens, 32)

    def outcome(model, **options):
        states = model(ids, use_cache=False, **options).last_hidden_state
        return states, torch.autograd.grad(states, [one for one in model.parameters() if one.requires_grad], slope)

    torch.testing.assert_close(outcome(fused, paths=layout), outcome(stock), atol=2e-4, rtol=1e-4)
