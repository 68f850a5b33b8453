"""Tiny mixtures of experts, tiled image-text models, and models of no family that we know."""

import transformers as tf

from tests.tiny import CHATML, CLIP, ENDS, QWEN_TEXT, QWEN_TOWER, SIZES, TEXT, opening, qwen_processor, tokenizer

# More experts than a short sample reaches, and a dense layer among the sparse ones.
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [1]}
SIGLIP = {"model_type": "siglip_vision_model", **CLIP, "num_hidden_layers": 2, "vision_use_head": False}
SQUARE = {"height": 32, "width": 32}
PINPOINTS = [[32, 32], [32, 64], [64, 32], [64, 64], [96, 96]]
TEMPLATE = CHATML.replace("IMAGE", "<image>")


def qwen3moe(**options):
    config = tf.Qwen3MoeConfig(**TEXT, **ENDS, **EXPERTS, norm_topk_prob=True, **options)
    return tf.Qwen3MoeForCausalLM(config), tokenizer(chat_template=CHATML)


def qwen3vlmoe(**options):
    processor, ids = qwen_processor("Qwen3VL", min_pixels=64 * 64, max_pixels=12 * 32 * 32, patch_size=16)
    tower = {**QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1], "initializer_range": 0.1}
    text = {**QWEN_TEXT, **EXPERTS, "head_dim": 8, **options}
    config = tf.Qwen3VLMoeConfig(text_config=text, vision_config=tower, **ids)
    return tf.Qwen3VLMoeForConditionalGeneration(config), processor


def balanced():
    """Its configuration asks for the routers' auxiliary loss."""
    return qwen3vlmoe(output_router_logits=True, router_aux_loss_coef=0.5)


def internvl():
    """Its rotary scaling begins only past any sample's length."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    names["video_token"] = "<video>"
    words = tokenizer(*names.values(), extra_special_tokens=names)
    images, videos = tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4), tf.InternVLVideoProcessor()
    processor = tf.InternVLProcessor(images, words, videos, 4, CHATML.replace("IMAGE", "<IMG_CONTEXT>\n"))
    config = tf.InternVLConfig(
        text_config={"model_type": "qwen2", **TEXT, **ENDS, "rope_parameters": rope},
        vision_config={**CLIP, "num_hidden_layers": 2, "initializer_range": 0.1},
        image_token_id=5,
        image_seq_length=4,
    )
    return tf.InternVLForConditionalGeneration(config), processor


def onevision():
    """A grid of more than four crops is scaled down."""
    images = tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINPOINTS)
    parts = images, tokenizer("<image>", "<video>"), tf.LlavaOnevisionVideoProcessor()
    processor = tf.LlavaOnevisionProcessor(*parts, 4, "full", TEMPLATE, vision_aspect_ratio="anyres_max_4")
    config = tf.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", **TEXT, **ENDS},
        vision_config={**SIGLIP, "patch_size": 16},
        image_token_index=3,
        video_token_index=4,
        image_grid_pinpoints=PINPOINTS,
        vision_aspect_ratio="anyres_max_4",
    )
    return tf.LlavaOnevisionForConditionalGeneration(config), processor


def llavanext():
    """Its processor pads a batch's images to one number of crops."""
    images = tf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=PINPOINTS)
    words = opening(tokenizer("<image>", "<s>"))
    processor = tf.LlavaNextProcessor(images, words, 16, "default", TEMPLATE, num_additional_image_tokens=1)
    config = tf.LlavaNextConfig(
        text_config={"model_type": "llama", **TEXT, **ENDS},
        vision_config={"model_type": "clip_vision_model", **CLIP, "patch_size": 16},
        image_token_index=3,
        image_grid_pinpoints=PINPOINTS,
    )
    return tf.LlavaNextForConditionalGeneration(config), processor


def mistral3():
    """Its processor pads a batch's images to one size."""
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = tf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size={"height": 8, "width": 8})
    processor = tf.PixtralProcessor(images, words, 8, 2, CHATML.replace("IMAGE", "[IMG]"))
    config = tf.Mistral3Config(
        text_config={"model_type": "mistral", **TEXT, **ENDS, "head_dim": 8},
        vision_config={"model_type": "pixtral", **SIZES, "image_size": 64, "patch_size": 8, "head_dim": 8},
        image_token_index=3,
    )
    return tf.Mistral3ForConditionalGeneration(config), processor


def paligemma():
    """All of a prompt's tokens see each other."""
    words = tokenizer("<image>", "<s>", bos_token="<s>")
    images = tf.SiglipImageProcessor(size=SQUARE, image_seq_length=4)
    processor = tf.PaliGemmaProcessor(images, words, TEMPLATE)
    config = tf.PaliGemmaConfig(
        text_config={"model_type": "gemma", **TEXT, **ENDS, "head_dim": 8},
        vision_config={**SIGLIP, "patch_size": 16},
        image_token_index=3,
        projection_dim=32,
        hidden_size=32,
        vocab_size=384,
    )
    return tf.PaliGemmaForConditionalGeneration(config), processor


def gemma2():
    """It caps its logits."""
    config = tf.Gemma2Config(**TEXT, **ENDS, head_dim=8, sliding_window=16, final_logit_softcapping=1.5)
    return tf.Gemma2ForCausalLM(config), tokenizer(chat_template=CHATML)


def cohere():
    """It scales its logits."""
    return tf.CohereForCausalLM(tf.CohereConfig(**TEXT, **ENDS, logit_scale=2.0)), tokenizer(chat_template=CHATML)
