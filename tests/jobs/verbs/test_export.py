import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from pytest import approx
from safetensors.torch import load_file, save_file

import raytune_vlm
from raytune_vlm import UserError
from raytune_vlm.models.pushing import push
from tests import graphs
from tests.harness import fit, ready_for, said, scores_of, stop_at
from tests.hub import serve_uploads

pytestmark = pytest.mark.slow

QUICK = "train.max_steps=2", "eval.generate=false"


@pytest.fixture(scope="module")
def run(recipe_for):
    return fit(recipe_for("llama"), *QUICK)


@pytest.fixture
def uploads(monkeypatch):
    yield from serve_uploads(monkeypatch)


def tensors(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", ["adapter", "model", "graph", "on a run"])
def test_a_checkpoint_exports_as_a_run_that_ended_there_would(recipe_for, tmp_path, kind):
    recipe = graphs.coloured_recipe(tmp_path) if kind == "graph" else recipe_for("llama")
    settings = *QUICK, "train.ema=0.5", "train.schedule=constant", *["lora.rank=0"] * (kind == "model")
    if kind == "on a run":  # whose weights, and not those of model.name, are the base
        settings += (f"model.init_from={fit(recipe, *QUICK, 'lora.rank=0').folder}",)
    ended, stopped = fit(recipe, *settings), fit(recipe, *settings, "train.max_steps=3", signal=stop_at(2))
    before = files_of(stopped.folder)
    raytune_vlm.export(stopped.folder, tmp_path / "stopped")
    torch.testing.assert_close(tensors(tmp_path / "stopped"), ended.weights())
    assert files_of(stopped.folder) == before and "for 2 steps" in (tmp_path / "stopped/README.md").read_text()
    (stopped.folder / "result.json").unlink()  # as while it runs
    raytune_vlm.export(stopped.folder, tmp_path / "running", step=2)
    torch.testing.assert_close(tensors(tmp_path / "running"), ended.weights())
    with pytest.raises(UserError, match="no checkpoint of step 9; it has 2"):
        raytune_vlm.export(stopped.folder, tmp_path / "none", step=9)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_whole_model_has_its_bases_dtype_unless_told(recipe_for, model, tmp_path, rank):
    base = shutil.copytree(model("llama"), tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(model("llama"), dtype=torch.bfloat16).save_pretrained(base)
    run = fit(recipe_for("llama"), *QUICK, f"model.name={base}", f"lora.rank={rank}", "train.checkpoint_every=1")
    for name, dtype in (("default", None), ("full", "float32"), ("half", "fp16")):
        assert raytune_vlm.export(run.folder, tmp_path / name, merge=True, dtype=dtype) < 1e-3
    for name, dtype in (("default", torch.bfloat16), ("half", torch.float16)):
        rounded = {key: one.to(dtype) for key, one in tensors(tmp_path / "full").items()}
        torch.testing.assert_close(tensors(tmp_path / name), rounded, rtol=0, atol=0)
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name).dtype == dtype
    assert "Rounding its weights to bf16" in (tmp_path / "default/README.md").read_text()
    settings = {(tmp_path / name / "generation_config.json").read_text() for name in ("default", "full")}
    assert len(settings) == 1
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "full").save_pretrained(base)
    with pytest.raises(UserError, match="model has changed since"):
        raytune_vlm.export(run.folder, tmp_path / "changed", step=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "bf16"}, "add --merge"),
        ({"dtype": "int8"}, "there is no 'int8'"),
        ({"public": True}, "goes with --push"),
        ({"push": "a/b/c"}, "--push: Repo id"),
        ({"push": "me/model"}, "adapter_config.json names .* which others cannot open"),
    ],
)
def test_options_that_cannot_work_write_nothing(run, tmp_path, uploads, options, cause):
    with pytest.raises(UserError, match=cause):
        raytune_vlm.export(run.folder, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists() and not uploads.repositories


def test_a_push_is_private_and_holds_a_card_but_no_path_or_token(run, home, tmp_path, uploads):
    raytune_vlm.export(run.folder, out := tmp_path / "out", merge=True, push="me/model")
    pushed = uploads.repositories["me/model"]
    assert pushed.private and pushed.files == files_of(out)
    assert f"| `loss` | {run.result['before']['loss']:.4g} | {run.result['after']['loss']:.4g} |" in (
        pushed.files["README.md"].decode()
    )
    for private in (str(home.parent), uploads.token):
        assert not [name for name, content in pushed.files.items() if private.encode() in content]
    push(str(out), "me/open", public=True)
    assert not uploads.repositories["me/open"].private
    with pytest.raises(UserError, match="me/open is public"):
        push(str(out), "me/open", public=False)
    pushed.files["adapter_config.json"] = b"{}"
    with pytest.raises(UserError, match=r"holds adapter_config\.json"):
        push(str(out), "me/model", public=False)
    uploads.token = "another"
    with pytest.raises(UserError, match="wants an HF_TOKEN"):
        push(str(out), "me/third", public=False)


@pytest.mark.parametrize(
    ("overrides", "merge", "notes"),
    [
        (["model.parts.projector=full"], False, ["refuses this adapter"]),
        (["model.parts.projector=full"], True, []),
        (["model.parts.vision=lora", "lora.rank=20"], False, ["rank 32", "tower-connector", "chat-template"]),
    ],
)
def test_an_export_says_what_vllm_needs(recipe, tmp_path, overrides, merge, notes):
    run = fit(recipe, *QUICK, *overrides)
    raytune_vlm.export(run.folder, out := tmp_path / "out", merge=merge)
    found = [line for line in (out / "README.md").read_text().splitlines() if "vLLM" in line]
    found = [line for line in found if "stop_token_ids" not in line]
    assert len(found) == len(notes) and all(note in line for note, line in zip(notes, found, strict=True))
    stops = transformers.GenerationConfig.from_pretrained(out).eos_token_id
    assert set(run.loop.task.tokeniser.stop_ids) <= set(stops)
    if merge:
        weights = tensors(out)
        weights["stray.weight"] = weights.pop(min(name for name in weights if "proj" in name))
        save_file(weights, out / "model.safetensors")
        assert "2 tensor(s) are in it or the base alone" in run.loop.task.finish_export(str(out), None)[0]


def foreign_adapter(base, folder, loader=transformers.AutoModelForCausalLM, **config):
    """One that PEFT made, and its merge."""
    torch.manual_seed(0)
    adapted = get_peft_model(
        loader.from_pretrained(base), LoraConfig(**{"target_modules": ["q_proj", "up_proj"]} | config)
    )
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.2)
    adapted.save_pretrained(folder / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(base, folder / "merged"))
    return f"model.init_from={folder}/adapter", f"model.name={folder}/merged"


@pytest.mark.parametrize(
    ("config", "rank"),
    [
        ({"r": 2, "lora_alpha": 7}, 4),
        ({"r": 6, "lora_alpha": 3, "use_rslora": True}, 6),
        ({"r": 2, "rank_pattern": {"up_proj": 5}, "alpha_pattern": {"layers.0.self_attn.q_proj": 30}}, 5),
    ],
)
def test_a_run_starts_from_an_adapter_of_any_rank(recipe_for, model, tmp_path, config, rank):
    recipe, (start, merged) = recipe_for("llama"), foreign_adapter(model("llama"), tmp_path, **config)
    run, expected = fit(recipe, *QUICK, start), scores_of(recipe, merged)["loss"]
    assert run.result["before"]["loss"] == approx(expected, abs=1e-5) != scores_of(recipe)["loss"]
    assert (f"The adapter has rank {rank}" in said(run.events)) == (rank > 4)
    ups = [one for name, one in run.weights().items() if "lora_B" in name]
    assert all(one.shape[1] == rank and one.abs().sum(0).all() for one in ups)  # the added ranks learn too
    raytune_vlm.export(run.folder, tmp_path / "out", merge=True)
    assert scores_of(recipe, f"model.name={tmp_path}/out")["loss"] == approx(run.result["after"]["loss"], abs=1e-5)


def test_an_adapter_of_earlier_libraries_is_read_and_other_methods_are_refused(recipe_for, model, tmp_path):
    recipe, loader = recipe_for("qwen2vl"), transformers.AutoModelForImageTextToText
    start, merged = foreign_adapter(model("qwen2vl"), tmp_path, loader, r=4)
    old = {name.replace(".language_model", ""): one for name, one in tensors(tmp_path / "adapter").items()}
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    torch.save(old, tmp_path / "adapter/adapter_model.bin")
    assert scores_of(recipe, start)["loss"] == approx(scores_of(recipe, merged)["loss"], abs=1e-5)
    config = json.loads((file := tmp_path / "adapter/adapter_config.json").read_text())
    for key, value in {"use_dora": True, "init_lora_weights": "pissa", "peft_type": "IA3"}.items():
        file.write_text(json.dumps(config | {key: value}))
        with pytest.raises(UserError, match=f"has {key}: {value}, so it is not plain LoRA"):
            ready_for(recipe, start)
