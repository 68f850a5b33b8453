"""Published architectures at their real size. Each gives a configuration, and a processor with a made-up vocabulary."""

from typing import Any

import transformers as tf

from tests import tiny, tiny_towers

Architecture = tuple[Any, Any]


def _decoder(layers: int, width: int, inner: int, heads: int, kv_heads: int, words: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **tiny.ENDS, **more}


def _tower(layers: int, width: int, inner: int, heads: int, side: int, patch: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return {**sizes, "num_attention_heads": heads, "image_size": side, "patch_size": patch, **more}


def _three_axes(*section: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(section)}}


_30B_A3B = _decoder(48, 2048, 6144, 32, 4, 151936, head_dim=128)
_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def llama_2_7b() -> Architecture:
    return tf.LlamaConfig(**_decoder(32, 4096, 11008, 32, 32, 32000)), tiny.tokenizer(chat_template=tiny.CHATML)


def qwen3_8b() -> Architecture:
    config = tf.Qwen3Config(**_decoder(36, 4096, 12288, 32, 8, 151936, head_dim=128))
    return config, tiny.tokenizer(chat_template=tiny.CHATML)


def smolvlm_500m() -> Architecture:
    rows = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    words = tiny.tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *rows)
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 1024}, max_image_size={"longest_edge": 512})
    config = tf.Idefics3Config(
        text_config=_decoder(32, 960, 2560, 15, 5, 49280, model_type="llama"),
        vision_config=_tower(12, 768, 3072, 12, 512, 16),
        scale_factor=4,
        image_token_id=3,
        pad_token_id=0,
    )
    template = tiny.CHATML.replace("IMAGE", "<image>")
    return config, tf.Idefics3Processor(images, words, image_seq_len=64, chat_template=template)


def qwen2_vl_2b() -> Architecture:
    processor, ids = tiny.qwen_processor(min_pixels=256 * 28**2, max_pixels=1280 * 28**2)
    text = _decoder(28, 1536, 8960, 12, 2, 151936, **_three_axes(16, 24, 24))
    vision = {"depth": 32, "embed_dim": 1280, "hidden_size": 1536, "num_heads": 16}
    return tf.Qwen2VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids), processor


def qwen2_5_vl_7b() -> Architecture:
    processor, ids = tiny.qwen_processor("Qwen2_5_VL", min_pixels=256 * 28**2, max_pixels=1280 * 28**2)
    text = _decoder(28, 3584, 18944, 28, 4, 152064, **_three_axes(16, 24, 24))
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    return tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids), processor


def _qwen3_tower(depth: int, width: int, inner: int, out: int, **more: Any) -> tuple[dict[str, Any], Any]:
    """The configuration's keys for images, and the processor."""
    processor, ids = tiny.qwen_processor("Qwen3VL", min_pixels=256 * 32**2, max_pixels=1280 * 32**2, patch_size=16)
    vision = {"depth": depth, "hidden_size": width, "intermediate_size": inner, "out_hidden_size": out, "num_heads": 16}
    return {"vision_config": vision | more, **ids}, processor


def qwen3_vl_2b() -> Architecture:
    images, processor = _qwen3_tower(24, 1024, 4096, 2048, deepstack_visual_indexes=[5, 11, 17])
    text = _decoder(28, 2048, 6144, 16, 8, 151936, head_dim=128, **_three_axes(24, 20, 20))
    return tf.Qwen3VLConfig(text_config=text, tie_word_embeddings=True, **images), processor


def qwen3_30b_a3b() -> Architecture:
    return tf.Qwen3MoeConfig(**_30B_A3B), tiny.tokenizer(chat_template=tiny.CHATML)


def qwen3_vl_30b_a3b() -> Architecture:
    images, processor = _qwen3_tower(27, 1152, 4304, 2048, deepstack_visual_indexes=[8, 16, 24])
    return tf.Qwen3VLMoeConfig(text_config=_30B_A3B | _three_axes(24, 20, 20), **images), processor


def qwen3_5_9b() -> Architecture:
    images, processor = _qwen3_tower(27, 1152, 4304, 4096)
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    text = _decoder(32, 4096, 12288, 16, 4, 248320, head_dim=256, linear_value_head_dim=128, **linear)
    text["rope_parameters"] = _three_axes(11, 11, 10)["rope_parameters"] | {"partial_rotary_factor": 0.25}
    return tf.Qwen3_5Config(text_config=text, **images), processor


def gemma_3_4b() -> Architecture:
    small, processor = tiny.gemma3()
    ids = {name: getattr(small.config, name) for name in ("boi_token_index", "eoi_token_index", "image_token_index")}
    config = tf.Gemma3Config(
        text_config=_decoder(34, 2560, 10240, 8, 4, 262208, head_dim=256, sliding_window=1024),
        vision_config=_tower(27, 1152, 4304, 16, 896, 14, vision_use_head=False),
        mm_tokens_per_image=256,
        **ids,
    )
    images = tf.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    return config, tf.Gemma3Processor(images, processor.tokenizer, processor.chat_template, image_seq_length=256)


def internvl3_2b() -> Architecture:
    processor = tiny_towers.internvl()[1]
    config = tf.InternVLConfig(
        text_config=_decoder(28, 1536, 8960, 12, 2, 151674, model_type="qwen2"),
        vision_config=_tower(24, 1024, 4096, 16, 448, 14),
        image_token_id=5,
    )
    parts = tf.GotOcr2ImageProcessor(size={"height": 448, "width": 448}, max_patches=4), processor.tokenizer
    return config, tf.InternVLProcessor(*parts, processor.video_processor, 256, processor.chat_template)


def llava_onevision_7b() -> Architecture:
    grids = [[384 * rows, 384 * columns] for rows in (1, 2) for columns in (1, 2)]
    images = tf.LlavaOnevisionImageProcessor(size={"height": 384, "width": 384}, image_grid_pinpoints=grids)
    config = tf.LlavaOnevisionConfig(
        text_config=_decoder(28, 3584, 18944, 28, 4, 152128, model_type="qwen2"),
        vision_config=_tower(26, 1152, 4304, 16, 384, 14, model_type="siglip_vision_model", vision_use_head=False),
        image_token_index=3,
        video_token_index=4,
        image_grid_pinpoints=grids,
    )
    parts = images, tiny.tokenizer("<image>", "<video>"), tf.LlavaOnevisionVideoProcessor()
    return config, tf.LlavaOnevisionProcessor(*parts, 729, "full", tiny_towers.TEMPLATE)


def llava_1_5_7b() -> Architecture:
    words = tiny.opening(tiny.tokenizer("<image>", "<s>"))
    images = tf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    config = tf.LlavaConfig(
        text_config=_decoder(32, 4096, 11008, 32, 32, 32064, model_type="llama"),
        vision_config=_tower(24, 1024, 4096, 16, 336, 14, model_type="clip_vision_model"),
        image_token_index=3,
    )
    template = tiny.CHATML.replace("IMAGE", "<image>")
    return config, tf.LlavaProcessor(images, words, 14, "default", template, num_additional_image_tokens=1)


def phi_3_vision() -> Architecture:
    from raytune_vlm.models import phi3_vision

    words = tiny.opening(tiny.tokenizer("<|image|>", "<s>", "<|user|>", "<|assistant|>", "<|end|>"))
    rope = {"type": "su", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    text = _decoder(32, 3072, 8192, 32, 32, 32064, rope_scaling=rope, max_position_embeddings=131072)
    return phi3_vision.Phi3VConfig(**text, image_token_id=3), phi3_vision.Phi3VProcessor(words, num_crops=4)
