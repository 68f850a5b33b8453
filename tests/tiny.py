"""Tiny models with random weights, and data for them."""

import importlib
import json
import random

import numpy as np
import tokenizers
import torch
import transformers as tf
from PIL import Image

WORDS = "red green blue square circle left right top what which colour shape is the of a in yes no".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT = {**SIZES, "num_key_value_heads": 2, "vocab_size": 384, "initializer_range": 0.1}
ENDS = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
QWEN_TEXT = {
    **TEXT,
    **ENDS,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 32, "num_heads": 2}
CLIP = {**SIZES, "image_size": 32, "patch_size": 8}


def tokenizer(*specials, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=370,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", *specials],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), "user", "assistant", "system"], trainer)
    backend.add_tokens([f"<unused{n}>" for n in range(384 - backend.get_vocab_size())])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>", **options
    )


def llama():
    config = tf.LlamaConfig(**TEXT, **ENDS, tie_word_embeddings=True)
    return tf.LlamaForCausalLM(config), tokenizer(chat_template=CHATML)


def gpt2():
    """A decoder that is not packed."""
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = tf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=384, initializer_range=0.1, **ENDS, **dropouts)
    return tf.GPT2LMHeadModel(config), tokenizer(chat_template=CHATML)


def smolvlm():
    rows = [f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)]
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *rows)
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = tf.Idefics3Processor(images, words, image_seq_len=4, chat_template=CHATML.replace("IMAGE", "<image>"))
    config = tf.Idefics3Config(
        text_config={"model_type": "llama", **TEXT, **ENDS},
        vision_config={**SIZES, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return tf.Idefics3ForConditionalGeneration(config), processor


def smolvlm2():
    model, first = smolvlm()
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    parts = tf.SmolVLMImageProcessor(**sizes), first.tokenizer, tf.SmolVLMVideoProcessor(**sizes)
    given = {key: getattr(model.config, key).to_dict() for key in ("text_config", "vision_config")}
    given["vision_config"].pop("model_type")
    config = tf.SmolVLMConfig(**given, image_token_id=model.config.image_token_id, pad_token_id=0)
    return tf.SmolVLMForConditionalGeneration(config), tf.SmolVLMProcessor(*parts, 4, first.chat_template)


def qwen_processor(kind="Qwen2VL", **sizes):
    words = tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    template = CHATML.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    images = tf.Qwen2VLImageProcessor(**sizes)
    videos = tf.Qwen3VLVideoProcessor() if kind == "Qwen3VL" else tf.Qwen2VLVideoProcessor()
    processor = getattr(tf, f"{kind}Processor")(images, words, videos, chat_template=template)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return processor, dict(zip(names, range(3, 7), strict=True))


def qwen2vl():
    processor, ids = qwen_processor(min_pixels=56 * 56, max_pixels=12 * 28 * 28)
    config = tf.Qwen2VLConfig(
        text_config=QWEN_TEXT,
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.1},
        tie_word_embeddings=True,
        **ids,
    )
    return tf.Qwen2VLForConditionalGeneration(config), processor


def qwen25vl():
    processor, ids = qwen_processor("Qwen2_5_VL", min_pixels=56 * 56, max_pixels=12 * 28 * 28)
    tower = {**QWEN_TOWER, "window_size": 56, "fullatt_block_indexes": [1], "initializer_range": 0.1}
    config = tf.Qwen2_5_VLConfig(text_config=QWEN_TEXT, vision_config=tower, **ids)
    return tf.Qwen2_5_VLForConditionalGeneration(config), processor


def qwen3vl():
    processor, ids = qwen_processor("Qwen3VL", min_pixels=64 * 64, max_pixels=12 * 32 * 32, patch_size=16)
    tower = {**QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1], "initializer_range": 0.1}
    config = tf.Qwen3VLConfig(text_config={**QWEN_TEXT, "head_dim": 8}, vision_config=tower, **ids)
    return tf.Qwen3VLForConditionalGeneration(config), processor


def opening(words):
    """The tokenizer puts a start token first, as Llama's does."""
    words.add_special_tokens({"bos_token": "<s>"})
    first = [("<s>", words.bos_token_id)]
    words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=first)
    return words


def llava():
    words = opening(tokenizer("<image>", "<s>"))
    images = tf.CLIPImageProcessor(size={"height": 32, "width": 32}, do_center_crop=False)
    template = CHATML.replace("IMAGE", "<image>")
    processor = tf.LlavaProcessor(images, words, 8, "default", template, num_additional_image_tokens=1)
    config = tf.LlavaConfig(
        text_config={"model_type": "llama", **TEXT, **ENDS},
        vision_config={"model_type": "clip_vision_model", **CLIP},
        image_token_index=3,
    )
    return tf.LlavaForConditionalGeneration(config), processor


def phi3v():
    from raytune_vlm.models import phi3_vision

    words = opening(tokenizer("<|image|>", "<s>", "<|user|>", "<|assistant|>", "<|end|>"))
    rope = {"type": "su", "short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.0, 3.0, 9.0, 27.0]}
    config = phi3_vision.Phi3VConfig(
        **TEXT,
        **ENDS,
        rope_scaling=rope,
        max_position_embeddings=131072,
        image_token_id=3,
        clip={**SIZES, "image_size": 56},
        auto_map={"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"},
    )
    model = phi3_vision.Phi3VForCausalLM(config)
    for separator in (model.model.vision_embed_tokens.glb_GN, model.model.vision_embed_tokens.sub_GN):
        separator.normal_()
    return model, phi3_vision.Phi3VProcessor(words, num_crops=4, num_img_tokens=4)


def gemma3():
    """Its image tokens see each other both ways."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = opening(tokenizer(*names.values(), "<s>", extra_special_tokens=names))
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = tf.Gemma3Processor(images, words, CHATML.replace("IMAGE", "<start_of_image>"), image_seq_length=4)
    config = tf.Gemma3Config(
        text_config={**TEXT, **ENDS, "head_dim": 8, "sliding_window": 16},
        vision_config={**CLIP, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    model = tf.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)
    return model, processor


def save_model(kind, folder):
    """`kind` names a function here, or one in another module of tests, as `module.function`."""
    torch.manual_seed(0)
    module, _, name = kind.rpartition(".")
    for part in getattr(importlib.import_module(f"tests.{module or 'tiny'}"), name)():
        part.save_pretrained(folder)
    return str(folder)


def picture(path, seed, size=None):
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(40, 130, 2)
    Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize((width, height)).save(path)


def clip(path, count=12, fps=4, size=(64, 64)):
    """A video without loss, whose frame n is a picture with n in its first pixel. Returns its frames."""
    import av

    frames = np.random.default_rng(count).integers(0, 256, (count, *size[::-1], 3), dtype=np.uint8)
    frames[:, 0, 0, 0] = range(count)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", fps, width=size[0], height=size[1], pix_fmt="bgr0")
        for frame in [*(av.VideoFrame.from_ndarray(one, "rgb24") for one in frames), None]:
            file.mux(stream.encode(frame))
    return frames


def write_chats(folder, name, count, images=True):
    """`messages` records of one or two exchanges: most share an image, some have two and some none."""
    rng = random.Random(name)
    folder.mkdir(parents=True, exist_ok=True)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    records = []
    for number in range(count):
        seeds = [] if not images or number % 5 == 4 else [number // 3] + [100 + number] * (number % 7 == 3)
        for seed in seeds:
            picture(folder / f"{name}-{seed}.png", [seed, len(name)])
        messages = []
        for turn in range(1 + (number % 4 == 1)):
            parts = [{"type": "image"} for _ in seeds if turn == 0] + [{"type": "text", "text": words(8)}]
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": words(6)}]
        records.append({"id": f"{name}-{number}", "messages": messages, "images": [f"{name}-{s}.png" for s in seeds]})
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / f"{name}.jsonl")
