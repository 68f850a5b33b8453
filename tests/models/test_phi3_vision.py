"""Our Phi-3-vision against the outputs of the original code, with the published checkpoint's names."""

import json
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from raytune_vlm.models.phi3_vision import Phi3VForCausalLM, Phi3VProcessor

pytestmark = pytest.mark.slow

EMBEDDINGS, ALIAS = "model.embed_tokens.weight", "model.vision_embed_tokens.wte.weight"


@pytest.fixture(scope="module")
def reference(shared):
    return json.loads((shared / "reference/phi3-vision.json").read_text())


def weight(key, shape):
    z = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith(".bias") or "norm" in key:
        return 0.1 * z + (not key.endswith(".bias"))
    if key.endswith(("_GN", "class_embedding", "embed_tokens.weight")):
        return z
    return z * (1.5 if "qkv_proj" in key else 1) / np.sqrt(np.prod(shape[1:]))


@pytest.fixture(scope="module")
def published(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    tensors = {key: torch.tensor(weight(key, shape)).float() for key, shape in reference["state_dict"].items()}
    save_file(tensors | {ALIAS: tensors[EMBEDDINGS].clone()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(reference["config"] | {"clip": {"num_hidden_layers": 3}}))
    model, report = Phi3VForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
@pytest.mark.parametrize("name", ["wide", "tall", "text_only"])
def test_pixels_embeddings_and_logits_equal_the_original(reference, published, name):
    case = next(case for case in reference["cases"] if case["name"] == name)
    images, seen = {}, []
    if "width_height" in case:
        width, height = case["width_height"]
        y, x = np.indices((height, width))
        colours = [255 * x // width, 255 * y // height, (37 * (x // 23) + 91 * (y // 17)) % 256]
        tiles, size = Phi3VProcessor(None).tile(Image.fromarray(np.stack(colours, -1).astype(np.uint8)))
        assert [list(size)] == case["image_sizes"]
        assert tiles.mean((1, 2, 3)).tolist() == approx(case["tile_mean"], abs=1e-4)
        assert tiles.std((1, 2, 3), correction=0).tolist() == approx(case["tile_std"], abs=1e-4)
        images = {"pixel_values": tiles[None], "image_sizes": torch.tensor([size])}
    with published.model.vision_embed_tokens.register_forward_hook(lambda _, __, output: seen.extend(output)):
        logits = published(torch.tensor([case["input_ids"]]), **images).logits
    for offset, values in case.get("image_embedding_probes", {}).items():
        assert seen[0][int(offset), :4].tolist() == approx(values, abs=1e-4)
    assert logits[0, -1].tolist() == approx(case["last_logits"], abs=1e-4)


def test_padded_sizes_and_token_counts_equal_the_original(reference):
    processor = Phi3VProcessor(None)
    for row in reference["size_table"]:
        _, size = processor.tile(Image.new("RGB", (row["width"], row["height"])))
        assert (*size, processor.token_count(*size)) == (row["padded_height"], row["padded_width"], row["tokens"])


def test_a_saved_model_keeps_the_published_names(reference, published, tmp_path):
    published.save_pretrained(tmp_path)
    assert set(safe_open(tmp_path / "model.safetensors", "pt").keys()) == reference["state_dict"].keys() - {ALIAS}


def test_the_embeddings_load_under_their_other_name(model, tmp_path):
    original = Phi3VForCausalLM.from_pretrained(model("phi3v"))
    original.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({ALIAS if key == EMBEDDINGS else key: t.clone() for key, t in tensors.items()}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    loaded = Phi3VForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded.get_input_embeddings().weight, original.get_input_embeddings().weight)
