"""Tiny random parts for Cream, and pages for it to read."""

import json
import random

import tokenizers
import torch
import transformers as tf

from tests import tiny

VISION = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
TSV = """\
level|page_num|block_num|par_num|line_num|word_num|left|top|width|height|conf|text
1|1|0|0|0|0|0|0|400|200|-1|
4|1|1|1|1|0|20|20|200|20|-1|
5|1|1|1|1|1|20|20|80|20|96.5|"Total
5|1|1|1|1|2|120|20|100|20|91|4,20
5|1|1|1|2|1|20|60|40|20|95| \

5|1|1|1|2|2|80|60|40|20|95|paid
5|1|2|1|1|1|20|160|40|20|95|Café
""".replace("|", "\t")


def _text_model(kind, config, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    names = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=list(names.values()), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(tiny.WORDS)], trainer)
    words = tf.PreTrainedTokenizerFast(tokenizer_object=backend, **{f"{k}_token": v for k, v in names.items()})
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    model = kind(config(vocab_size=300, d_model=32, max_position_embeddings=96, init_std=0.25, **sizes, **options))
    model.get_input_embeddings().weight.data[words.eos_token_id] /= 4  # or every answer would end at once
    return model, words


def bart():
    return _text_model(tf.BartForConditionalGeneration, tf.BartConfig)


def mbart():
    return _text_model(tf.MBartForConditionalGeneration, tf.MBartConfig, scale_embedding=True)


def dinov2():
    return tf.Dinov2Model(tf.Dinov2Config(**VISION, initializer_range=0.1)), tf.BitImageProcessor(**IMAGENET)


def clip():
    text = {**tiny.SIZES, "num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
    config = tf.CLIPConfig(text_config=text, vision_config={**VISION, "intermediate_size": 32})
    return tf.CLIPModel(config), tf.CLIPImageProcessor(**IMAGENET)


def save_part(kind, folder):
    if not folder.exists():
        torch.manual_seed(0)
        for part in globals()[kind]():
            part.save_pretrained(folder)
    return str(folder)


def page(number, words=None):
    """A Cream record for an image of 60 by 80 pixels. Every fifth has no OCR, and every other an object."""
    rng = random.Random(number)
    count = (0 if number % 5 == 4 else rng.randint(8, 14)) if words is None else words
    boxes = [(at % 4 * 15, at // 4 % 8 * 10) for at in range(count)]
    record = {
        "words": [
            {"id": 2 * at, "text": rng.choice(tiny.WORDS), "bbox": [[x, y], [x + 12, y], [x + 12, y + 8], [x, y + 8]]}
            for at, (x, y) in enumerate(boxes)
        ],
        "lines": [{"ids": list(range(2 * at, 2 * min(at + 4, count), 2))} for at in range(0, count, 4)],
        "qa_pairs": [
            [
                f"{asked} {rng.choice(tiny.WORDS)}?",
                " ".join(rng.choices(tiny.WORDS, k=rng.randint(1, 3))),
                f"{number}{at}",
            ]
            for at, asked in enumerate(["what", "which colour is", "top"][: 1 + number % 3])
        ],
        "captions": [f"a {rng.choice(tiny.WORDS)} square"],
    }
    return record | ({"objects": [{"text": "circle", "bbox": [30, 60, 50, 78]}]} if number % 2 else {})


def write_pages(folder, numbers, words=None):
    for name in ("image", "meta"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        tiny.picture(folder / "image" / f"{number:02d}.png", number, (60 + 30 * (number % 4 == 3), 80))
        (folder / "meta" / f"{number:02d}.json").write_text(json.dumps(page(number, words)))
    return str(folder)


def recipe(home, llm=None, stock=None):
    """Four steps over 7 pages with 13 questions, and 3 pages with 6 for validation."""
    pages = home / "pages"
    if not pages.exists():
        write_pages(pages / "train", range(7))
        write_pages(pages / "validation", range(7, 10))
    model = {"name": stock}
    if not stock:
        model = {"name": save_part("bart", home / "bart"), "vision": save_part("dinov2", home / "dinov2")}
        model |= {"max_patches": 12, "max_ocr_tokens": 64, "max_text_tokens": 80, "dropout": 0}
        model |= {"llm": llm, "queries": 3} if llm else {}
    return {
        "task": "document",
        "model": model,
        "data": {
            **{split: [{"path": str(pages), "format": "cream", "split": split}] for split in ("train", "validation")},
            "cache": str(home / "cache"),
        },
        "train": {"epochs": 2, "global_batch_size": 7, "lr": 3e-3, "eps": 1e-3, "min_lr": 1e-3},
        "eval": {"max_new_tokens": 4, "every": 100, "before": False},
        "output": str(home / "runs" / "document"),
    }
