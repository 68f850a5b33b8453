"""The size at which the preview says that each kind of model gets an image."""

import io

import numpy as np
import pytest
import transformers as tf
from PIL import Image
from pytest import approx

from raytune_vlm.data import video
from raytune_vlm.recipe import load_recipe
from raytune_vlm.reporting.figures import draw
from raytune_vlm.tasks.resizing import measure
from raytune_vlm.tasks.view import Figure, Seen
from tests import tiny


def task_of(recipe):
    return load_recipe(recipe).make_task()


@pytest.mark.parametrize(
    ("kind", "images", "size", "tiles"),
    [
        ("smolvlm", 1, (64, 32), 2),
        ("qwen2vl", 1, (140, 56), 1),
        ("llava", 1, (32, 32), 1),
        ("gemma3", 1, (32, 32), 1),
        ("phi3v", 1, (112, 44), 2),  # without its white padding
        ("tiny_towers.internvl", 1, (96, 32), 3),
        ("tiny_towers.onevision", 1, (96, 39), 9),
        ("tiny_towers.onevision", 2, (32, 12), 1),  # among others, it is one padded square
        ("tiny_towers.llavanext", 2, (96, 39), 9),
        ("tiny_towers.mistral3", 1, (64, 32), 1),
    ],
)
def test_a_wide_image_in_each_family(recipe_for, kind, images, size, tiles):
    Image.new("RGB", (250, 100)).save(file := io.BytesIO(), "PNG")
    figures = task_of(recipe_for(kind)).as_seen([Figure(file.getvalue())] * images)
    assert [one.seen for one in figures] == [Seen(size, tiles=tiles)] * images


@pytest.mark.parametrize("kind", ["qwen2vl", "smolvlm2"])
def test_a_clip_has_the_size_of_its_frames(recipe_for, kind, tmp_path):
    tiny.clip(tmp_path / "a.mkv", size=(170, 110))
    clip = video.from_file((tmp_path / "a.mkv").read_bytes(), video.Sampling())
    (figure,) = task_of(recipe_for(kind)).as_seen([Figure(clip.content)])
    size = {"qwen2vl": "420 by 280", "smolvlm2": "32 by 32"}[kind]
    assert draw(figure)["size"] == f"The model gets 6 frames of {size}; they are stored at 170 by 110."


def through(processor):
    return lambda image: {name: value.numpy() for name, value in processor([image], return_tensors="pt").items()}


def test_a_crop_is_found_and_so_are_patches_in_a_row():
    seen = measure(through(tf.CLIPImageProcessor()), (300, 400))
    assert seen.size == (224, 224) and seen.box == approx((0, 0.125, 1, 0.875), abs=0.003)
    assert measure(through(tf.Siglip2ImageProcessor(max_num_patches=12)), (300, 400)) == Seen((48, 64))


def test_outputs_that_are_no_picture_give_no_size():
    def shuffled(image):
        return {"pixel_values": np.random.default_rng(0).permutation(np.asarray(image) / 255, 1).transpose(2, 0, 1)}

    assert measure(shuffled, (60, 80)) is None
    assert measure(lambda image: {"pixel_values": np.asarray(image).reshape(-1, 48)}, (60, 80)) is None
