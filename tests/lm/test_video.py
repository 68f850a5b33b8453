"""Clips, against each family's own processor and forward pass."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from pytest import approx

from raytune_vlm.data import video
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.steps import load_sample
from tests import tiny
from tests.harness import cached_images, fit, ready_for

TAKEN = [1, 3, 5, 7, 9, 11]  # of three seconds at four frames each


def recipe_of(recipe, folder, *records):
    (folder / "clips.json").write_text(json.dumps(records))
    sources = [{"path": str(folder / "clips.json"), "format": "messages"}]
    return recipe | {"data": {"train": sources, "validation": sources, "cache": str(folder / "cache")}}


def asking(text, **media):
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "left"}], **media}


@pytest.mark.parametrize("kind", ["smolvlm2", "qwen2vl", "qwen25vl", "qwen3vl"])
def test_a_clip_has_the_loss_and_answer_that_transformers_gives_it(recipe_for, tmp_path, kind):
    frames, recipe = tiny.clip(tmp_path / "a.mkv"), recipe_for(kind)
    tiny.picture(tmp_path / "a.png", 0, (64, 64))
    both = kind != "smolvlm2"  # whose processor takes images or videos, but not both
    record = asking("what <video>" + "of <image>" * both + "which", videos=["a.mkv"], images=["a.png"] * both)
    run = fit(recipe_of(recipe, tmp_path, record, record), "train.max_steps=2")
    assert run.loop.plan.sets[0].features and len(cached_images(tmp_path / "cache")) == 1 + both
    processor = tf.AutoProcessor.from_pretrained(name := recipe["model"]["name"])
    marks = ("<|vision_start|><|video_pad|><|vision_end|>", "of <|vision_start|><|image_pad|><|vision_end|>")
    prompt = f"<|im_start|>user\nwhat {''.join(marks) if both else '<video>'}which<|im_end|>\n<|im_start|>assistant\n"
    about = {"total_num_frames": 12, "fps": 4, "duration": 3, "frames_indices": TAKEN}
    media = {"videos": [frames[TAKEN]], "video_metadata": [about], "do_sample_frames": False, "return_tensors": "pt"}
    media |= {"images": [Image.open(tmp_path / "a.png")]} if both else {}
    asked, whole = (processor(text=prompt + rest, **media) for rest in ("", "left<|im_end|>"))
    model, start = tf.AutoModelForImageTextToText.from_pretrained(name), asked["input_ids"].shape[1]
    logits = model(**whole).logits[0, start - 1 : -1]
    loss = torch.nn.functional.cross_entropy(logits, whole["input_ids"][0, start:]).item()
    assert run.result["before"]["loss"] == approx(loss, abs=1e-5) and run.curve()[0] == approx(loss, abs=1e-5)
    uncached = fit(recipe_of(recipe, tmp_path, record, record), "train.max_steps=2", "fast.features=false")
    assert uncached.curve() == approx(run.curve(), abs=1e-5) and uncached.predictions() == run.predictions()


@pytest.mark.parametrize(
    ("count", "fps", "settings", "taken"),
    [(12, 4, {}, TAKEN), (1, 25, {}, [0, 0]), (50, 25, {"fps": 1}, [12, 37]), (900, 30, {"max_frames": 2}, [225, 675])],
)
def test_frames_are_the_middles_of_equal_stretches(count, fps, settings, taken):
    assert list(video.Sampling(**settings).indices(count, fps)) == taken


def test_a_file_and_a_list_of_frames_give_the_same_frames(recipe_for, tmp_path):
    frames = tiny.clip(tmp_path / "a.mkv", size=(96, 64))
    for at in TAKEN:
        Image.fromarray(frames[at]).save(tmp_path / f"{at}.png")
    names = [f"{at}.png" for at in TAKEN]
    parts = [{"type": "video", "video": names}, {"type": "text", "text": "what"}]
    records = asking("what", video="a.mkv"), asking("<video>what", videos=[names]), asking("what", video=names)
    (shard,) = ready_for(recipe_of(recipe_for("qwen2vl"), tmp_path, *records, asking(parts))).splits.shards("train")
    for sample in (load_sample(shard.uri, row) for row in range(4)):
        (key,) = sample.row["images"]
        assert np.array_equal(video.as_clip(sample.image(key)).frames(), frames[TAKEN])


@pytest.mark.parametrize(
    ("kind", "file", "reason"),
    [
        ("qwen2vl", "absent.mp4", "no such file"),
        ("qwen2vl", "clips.json", "cannot be decoded as a video"),
        ("llava", "a.mkv", "the model reads none"),
        ("smolvlm", "a.mkv", "the model reads none"),
        ("gemma3", "a.mkv", "the model reads none"),
        ("llama", "a.mkv", "reads only text"),
    ],
)
def test_a_clip_that_cannot_be_shown_is_rejected(recipe_for, tmp_path, kind, file, reason):
    tiny.clip(tmp_path / "a.mkv")
    assert reason in ready_for(recipe_of(recipe_for(kind), tmp_path, asking("a", video=file))).rejects[0]["reason"]


def test_a_playlist_is_not_followed(tmp_path):
    tiny.clip(tmp_path / "a.mkv")
    with pytest.raises(RecordError, match="cannot be decoded as a video"):
        video.from_file(f"ffconcat version 1.0\nfile '{tmp_path}/a.mkv'\n".encode(), video.Sampling())
