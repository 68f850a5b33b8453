"""What a recipe may ask of a family, and what it is told where that does less than it seems to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from raytune_vlm import UserError, load_recipe
from raytune_vlm.data.shards import read_rows
from raytune_vlm.models import loading
from raytune_vlm.models.exporting import CPU, ON_CPU
from raytune_vlm.models.files import find_model
from raytune_vlm.models.settings import ModelSettings
from raytune_vlm.tasks.gui import convention
from tests import tiny
from tests.harness import ready_for
from tests.lm.test_video import asking, recipe_of


def edited(model, folder, file, **changes):
    shutil.copytree(model, folder)
    path = Path(folder, file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return str(folder)


def processor_of(name, **given):
    settings = ModelSettings(name=name, processor=given)
    before = settings.model_dump()
    try:
        return loading.load_processor(find_model(settings), settings)
    finally:
        assert settings.model_dump() == before


@pytest.fixture
def task(recipe_for):
    return lambda kind, *overrides: load_recipe(recipe_for(f"tiny_towers.{kind}"), overrides).make_task()


@pytest.mark.parametrize(
    ("kind", "given", "shape"),
    [
        ("qwen2vl", {"size": {"shortest_edge": 784, "longest_edge": 8 * 784}}, (32, 1176)),
        ("qwen3vl", {"min_pixels": 1024, "max_pixels": 2048}, (8, 1536)),
        ("smolvlm", {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.3], "resample": 2}, (1, 1, 3, 32, 32)),
        ("llava", {"size": {"height": 16, "width": 16}, "padding_side": "left", "patch_size": 4}, (1, 3, 16, 16)),
        ("tiny_towers.internvl", {"max_patches": 1, "size": 32}, (1, 3, 32, 32)),
        ("tiny_towers.internvl", {"crop_to_patches": False}, (1, 3, 32, 32)),
        ("tiny_towers.onevision", {"image_grid_pinpoints": [[32, 32]]}, (1, 2, 3, 32, 32)),
    ],
)
def test_a_processor_setting_is_applied(model, kind, given, shape):
    processor = processor_of(model(kind), **given)
    made = processor(text=processor.image_token, images=[Image.new("RGB", (400, 200))], return_tensors="pt")
    assert made["pixel_values"].shape == shape


def test_a_processor_setting_that_would_be_ignored_is_refused(model, tmp_path):
    images = json.loads(Path(model("qwen2vl"), "processor_config.json").read_text())["image_processor"]
    bounds = {"min_pixels": 3136, "max_pixels": 12845056}  # as Qwen2-VL is published
    published = edited(model("qwen2vl"), tmp_path / "qwen", "processor_config.json", image_processor=images | bounds)
    with pytest.raises(UserError, match=r"12845056.*and not .*; set min_pixels and max_pixels instead"):
        processor_of(published, size={"shortest_edge": 3136, "longest_edge": 1003520})
    assert processor_of(published, max_pixels=1003520).image_processor.size.longest_edge == 1003520
    for kind in ("qwen2vl", "llama"):
        with pytest.raises(UserError, match="has no setting 'do_image_splitting'"):
            processor_of(model(kind), do_image_splitting=False)
    assert processor_of(model("llama"), use_fast=True, padding_side="left").padding_side == "left"


def test_internvl_in_its_makers_format_names_the_converted_ones(recipe_for, model, tmp_path):
    name = edited(model("tiny_towers.internvl"), tmp_path / "own", "config.json", model_type="internvl_chat")
    with pytest.raises(UserError, match="ends in -hf"):
        ready_for(recipe_for(), f"model.name={name}", "model.trust_remote_code=true")


@pytest.mark.parametrize("kind", ["internvl", "onevision", "llavanext"])
def test_a_video_is_rejected_where_the_family_reads_none(recipe_for, tmp_path, kind):
    tiny.clip(tmp_path / "a.mkv")
    ready = ready_for(recipe_of(recipe_for(f"tiny_towers.{kind}"), tmp_path, asking("what", video="a.mkv")))
    assert "it has a video, and the model reads none" in str(ready.rejects)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_every_kind_of_qwen3_counts_in_thousandths(kind):
    assert convention.of_family(kind) == "thousandths"


def test_a_saved_convention_outlasts_the_familys(recipe_for, model, tmp_path):
    recipe, saved = recipe_for("tiny_towers.qwen3vlmoe") | {"task": "gui"}, {"version": 1, "coordinates": "relative"}
    recipe["data"] = {"train": [{"path": "unread.json", "format": "table"}]}
    name = edited(recipe["model"]["name"], tmp_path / "trained", "gui.json", **saved)
    assert load_recipe(recipe).make_task().coordinates == "thousandths"
    assert load_recipe(recipe, [f"model.name={name}"]).make_task().coordinates == "relative"


def test_a_mixtures_boxes_are_written_as_the_dense_models_are(recipe_for, tmp_path):
    tiny.picture(tmp_path / "a.png", 0, (400, 200))
    record = asking("<image>what is at <bbox>", images=["a.png"], objects={"bbox": [[40, 40, 200, 200]]})
    ready = ready_for(recipe_of(recipe_for("tiny_towers.qwen3vlmoe"), tmp_path, record))
    (tokens,) = read_rows(ready.sets["train"][0].shards[0].uri, ["tokens"])[0].to_pylist()
    assert "[100, 200, 500, 1000]" in ready.task.tokeniser.text([one for one in tokens if one >= 0])


@pytest.mark.parametrize(
    ("choice", "linears", "routed"),
    [
        ("{}", 15, []),
        ("{targets: [down_proj]}", 1, []),
        ("{regex: '.*mlp.*'}", 3, []),
        ("{targets: [experts.down_proj]}", 0, ["0.mlp.experts.down_proj", "2.mlp.experts.down_proj"]),
        ("{targets: [gate, v_proj], last: 2}", 1, ["2.mlp.gate.weight"]),
        ("{targets: [experts], exclude: [layers.0, down]}", 0, ["2.mlp.experts.gate_up_proj"]),
    ],
)
def test_experts_and_routers_get_lora_only_by_name(task, choice, linears, routed):
    selection = task("qwen3moe", f"lora={choice}").lm.skeleton()[1]
    assert (len(selection.lora["language"]), selection.routed) == (linears, tuple(f"model.layers.{n}" for n in routed))


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ("{targets: [q_proj, gate_up_proj]}", "`experts` names them"),
        ("{targets: [experts], dropout: 0.1}", "must be 0"),
    ],
)
def test_lora_that_experts_cannot_take_is_refused(task, choice, reason):
    with pytest.raises(UserError, match=reason):
        task("qwen3moe", f"lora={choice}").check()


def test_lora_on_experts_keeps_no_copy_of_them_for_the_backward_pass(task):
    net, shapes = task("qwen3moe", "lora.targets=[experts]").load(ON_CPU).net, []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: shapes.append(one.shape) or one, lambda one: one):
        assert net(torch.arange(5)[None]).logits.requires_grad
    assert shapes and not [shape for shape in shapes if len(shape) == 3 and shape[0] == 12]


def test_a_recipe_is_told_what_it_leaves_out_of_the_experts(task, model, tmp_path):
    assert task("qwen3moe").check() == [
        "The routed experts stay frozen; to give them LoRA, add `experts` to lora.targets."
    ]
    assert task("qwen3moe", "lora.targets=[experts]").check() == task("qwen3moe", "lora.rank=0").check() == []
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    changes = {"output_router_logits": True, "rope_parameters": rope, "max_position_embeddings": 64}
    unpacked = edited(model("tiny_towers.qwen3moe"), tmp_path / "generic", "config.json", **changes)
    assert "auxiliary loss, which the generic path omits" in " ".join(
        task("qwen3moe", f"model.name={unpacked}").check()
    )


@pytest.mark.slow
def test_the_weights_counted_as_quantised_are_those_that_are(task):
    quantised = task("qwen3moe", "model.quantization=nf4")
    net = loading.load_model(quantised.files, quantised.model, "fp32", CPU)
    states = [one.quant_state for one in net.parameters() if hasattr(one, "quant_state")]
    assert quantised.footprint().quantised == sum(state.shape.numel() for state in states) > 0
    assert net.model.layers[0].mlp.experts.down_proj.dtype == torch.float32
    assert "unquantised" in " ".join(quantised.check())
