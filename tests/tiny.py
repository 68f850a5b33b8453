"""Tiny models with random weights, and data for them."""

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


def qwen_processor(**sizes):
    words = tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    template = CHATML.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    images = tf.Qwen2VLImageProcessor(**sizes)
    processor = tf.Qwen2VLProcessor(images, words, tf.Qwen2VLVideoProcessor(), chat_template=template)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return processor, dict(zip(names, range(3, 7), strict=True))


def qwen2vl():
    processor, ids = qwen_processor(min_pixels=56 * 56, max_pixels=12 * 28 * 28)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = tf.Qwen2VLConfig(
        text_config={**TEXT, **ENDS, "rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.1},
        tie_word_embeddings=True,
        **ids,
    )
    return tf.Qwen2VLForConditionalGeneration(config), processor


def save_model(kind, folder):
    torch.manual_seed(0)
    for part in globals()[kind]():
        part.save_pretrained(folder)
    return str(folder)


def picture(path, seed, size=None):
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(40, 130, 2)
    Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize((width, height)).save(path)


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
