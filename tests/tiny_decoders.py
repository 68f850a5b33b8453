"""Tiny models whose decoders have sliding windows or linear attention."""

import transformers as tf

from tests import tiny
from tests.tiny import CHATML, ENDS, QWEN_TOWER, TEXT, qwen_processor, tokenizer

WINDOW = {**TEXT, **ENDS, "sliding_window": 9}
GEMMA = {**WINDOW, "head_dim": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5}
GEMMA["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}  # of the layers without a window
HYBRID = {**TEXT, **ENDS, "head_dim": 16, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


def stirred(model):
    """Fresh norms are all alike, and fresh linear attention forgets within a few tokens: both would hide faults."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data += 0.2 * parameter.data.clone().normal_()
        elif name.endswith("A_log"):
            parameter.data.uniform_(-5, -1)
        elif name.endswith(("conv1d.weight", "mm_input_projection_weight")):
            parameter.data.normal_(std=0.4)
    return model


def gemma3():
    """As in the published vocabulary, the line breaks around an image merge with those before it."""
    first, processor = tiny.gemma3()
    processor.tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    config = first.config.to_dict() | {"text_config": {**GEMMA, "vocab_size": 387}}
    return stirred(tf.Gemma3ForConditionalGeneration(tf.Gemma3Config.from_dict(config))), processor


def gemma3text():
    config = tf.Gemma3TextConfig(**GEMMA, final_logit_softcapping=2.0)
    return stirred(tf.Gemma3ForCausalLM(config)), tokenizer(chat_template=CHATML)


def mistral():
    return tf.MistralForCausalLM(tf.MistralConfig(**WINDOW)), tokenizer(chat_template=CHATML)


def phi3():
    return tf.Phi3ForCausalLM(tf.Phi3Config(**WINDOW)), tokenizer(chat_template=CHATML)


def qwen3():
    config = tf.Qwen3Config(**WINDOW, head_dim=8, use_sliding_window=True, max_window_layers=1)
    return stirred(tf.Qwen3ForCausalLM(config)), tokenizer(chat_template=CHATML)


def stretched():
    """Its rotary scaling follows the length of a sample of more than 200 tokens."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    config = tf.LlamaConfig(**TEXT, **ENDS, max_position_embeddings=200, rope_parameters=rope)
    return tf.LlamaForCausalLM(config), tokenizer(chat_template=CHATML)


def qwen35(kind="Qwen3_5", **more):
    processor, ids = qwen_processor("Qwen3VL", min_pixels=64 * 64, max_pixels=12 * 32 * 32, patch_size=16)
    tower = {**QWEN_TOWER, "num_position_embeddings": 16, "initializer_range": 0.1}
    text = {**HYBRID, "rope_parameters": dict(ROPE), **more}
    config = getattr(tf, f"{kind}Config")(text_config=text, vision_config=tower, **ids)
    return stirred(getattr(tf, f"{kind}ForConditionalGeneration")(config)), processor


def qwen35moe():
    return qwen35("Qwen3_5Moe", **EXPERTS)


def qwen35text():
    config = tf.Qwen3_5TextConfig(**HYBRID, rope_parameters=dict(ROPE))
    return stirred(tf.Qwen3_5ForCausalLM(config)), tokenizer(chat_template=CHATML)
