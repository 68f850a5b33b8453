"""Published chat templates and vocabularies, read from the installed packages that carry them."""

import base64
import functools
import json
import re
from importlib.metadata import distribution
from pathlib import Path

import transformers as tf
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges
from transformers.utils import sentencepiece_model_pb2_new

from tests import tiny


def packaged(package, path):
    """Without importing the package."""
    return Path(distribution(package).locate_file(path))


TEMPLATES = {file.stem: file for file in sorted(packaged("trl", "trl/chat_templates").glob("*.jinja"))}
_MARKED = re.compile(  # what looks like a special token in a template
    r"""<[|｜][^<>\s']+?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|<image>|</assistant>"""  # noqa: RUF001
)
_QWEN_SPECIAL = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end "
    "vision_start vision_end vision_pad image_pad video_pad"
)
_QWEN_PLAIN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def source(name):
    return TEMPLATES[name].read_text()


def _marked(*prefixes):
    names = (name for name in TEMPLATES if name.startswith(prefixes))
    return sorted({token for name in names for token in _MARKED.findall(source(name))})


def _from_ranks(ranks, specials, pattern, **named):
    converter = TikTokenConverter(pattern=pattern, extra_special_tokens=specials)
    converter.load_tiktoken_bpe = lambda _: {base64.b64decode(token): int(rank) for token, rank in ranks}
    return tf.PreTrainedTokenizerFast(tokenizer_object=converter.converted(), **named)


def _from_tiktoken(package, ranks, code, specials, **named):
    pattern = re.search(r'(?i)pat_str = r"+(.*?)"+ +#', packaged(package, code).read_text())[1]
    return _from_ranks(map(str.split, packaged(package, ranks).read_text().splitlines()), specials, pattern, **named)


@functools.cache
def qwen():
    """Of Qwen2 to Qwen3, whose special tokens follow the ordinary ones in this order."""
    files = "dashscope/resources/qwen.tiktoken", "dashscope/tokenizers/qwen_tokenizer.py"
    specials = [f"<|{name}|>" for name in _QWEN_SPECIAL.split()]
    words = _from_tiktoken("dashscope", *files, specials, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    words.add_tokens([AddedToken(token, normalized=False) for token in _QWEN_PLAIN])
    return words


@functools.cache
def llama3():
    files = "llama_models/llama3/tokenizer.model", "llama_models/llama3/tokenizer.py"
    named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return _from_tiktoken("llama-models", *files, [*named.values(), *_marked("llama3", "idefics3")], **named)


@functools.cache
def tekken():
    read = json.loads(packaged("mistral-common", "mistral_common/data/tekken_240911.json").read_text())
    config = read["config"]
    used = read["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    ranks, specials = [(one["token_bytes"], one["rank"]) for one in used], _marked("mistral_large", "mistral_medium")
    return _from_ranks(ranks, ["<s>", "</s>", *specials], config["pattern"], bos_token="<s>", eos_token="</s>")


@functools.cache
def mistral():
    """Mistral 7B's, a SentencePiece one."""
    model = sentencepiece_model_pb2_new.ModelProto()
    model.ParseFromString(packaged("mistral-common", "mistral_common/data/tokenizer.model.v1").read_bytes())
    vocabulary = {piece.piece: at for at, piece in enumerate(model.pieces)}
    merges = generate_merges(vocabulary, {piece.piece: piece.score for piece in model.pieces})
    return tf.LlamaTokenizer(vocabulary, merges, extra_special_tokens=["<image>", "<end_of_utterance>"])


@functools.cache
def _stand_in(family):
    words = tiny.tokenizer(*_marked(family), "<s>", bos_token="<s>")
    words.add_tokens(["<think>", "</think>"])
    return words


_VOCABULARIES = {
    qwen: ("qwen",),
    llama3: ("llama3", "idefics3"),
    tekken: ("mistral_large", "mistral_medium"),
    mistral: ("mistral", "llava_next", "idefics2"),
}


def tokenizer_for(name):
    """A real vocabulary where one fits, and otherwise a tiny one with the template's special tokens."""
    real = (build for build, prefixes in _VOCABULARIES.items() if name.startswith(prefixes))
    return next(real, lambda: _stand_in(re.match("[a-z]+", name)[0]))()


def qwen3():
    """A tiny model around Qwen's vocabulary and Qwen3's template."""
    words = qwen()
    words.chat_template, ends = (
        source("qwen3"),
        {"eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id},
    )
    sizes = tiny.TEXT | {"vocab_size": len(words), "head_dim": 8, "num_hidden_layers": 2}
    return tf.Qwen3ForCausalLM(tf.Qwen3Config(**sizes, **ends, tie_word_embeddings=True)), words
