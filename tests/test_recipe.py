"""Recipes, overrides and the run folder."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from raytune_vlm import UserError, load_recipe
from raytune_vlm.training.folder import RunFolder
from tests.harness import ROOT, command

SMALL = "model: {name: org/model}\ndata:\n  train: [{path: a.json, format: qa, images: pictures}]\ntrain: {lr: 5e-4}\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes/r.yaml").write_bytes(b"\xef\xbb\xbf" + SMALL.replace("\n", "\r\n").encode())
    return "recipes/r.yaml"


def test_paths_start_from_the_recipe_or_from_the_command_line(file, tmp_path):
    recipe = load_recipe(file, ["data.train.0.path=a.json", "data.validation.0={path: 's3://b/v.json', format: qa}"])
    assert (recipe.data.train[0].path, recipe.data.train[0].images) == (
        f"{tmp_path}/a.json",
        f"{tmp_path}/recipes/pictures",
    )
    assert (recipe.data.validation[0].path, recipe.output) == ("s3://b/v.json", f"{tmp_path}/runs/r")
    assert (recipe.model.name, recipe.train.lr) == ("org/model", 5e-4)
    (tmp_path / "saved.yaml").write_text(recipe.to_yaml())
    assert load_recipe("saved.yaml") == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "train: unknown key 'epoch'; did you mean 'epochs'"),
        ("data.train.0.image=x", "did you mean 'images'"),
        ("task=", "task: is empty; choose from chat"),
        ("trian.lr=1", "did you mean 'train'"),
        ("train.lr=fast", "train.lr: Input should be a valid number"),
        ("train.lr=.nan", "finite"),
        ("tracking.name=2024-01-02", "put it in quotes"),
        ("train.lr", "write key=value"),
        ("data.train.3.path=x", "list position from 0 to 1"),
        ("scale.workers=[3,2]", "min no larger than max"),
        ("task=absent.module:Task", "put it on PYTHONPATH"),
        ("task=chta", "did you mean 'chat'"),
        ("output=s3://me:hunter2@bucket/run", "may not hold credentials"),
        ("model.processor.token=hunter2", "may not hold a secret"),
    ],
)
def test_a_mistake_is_named(file, override, message):
    with pytest.raises(UserError, match=message) as error:
        load_recipe(file, [override])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL + "train: {epochs: 2}", "'train' is given twice"),
        ("a: !!python/name:os.system", "not valid YAML"),
        ("", "not a recipe"),
    ],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_a_heading_whose_entries_are_commented_out(file):
    assert load_recipe(file, ["data.validation=", "model.processor=", "eval="]) == load_recipe(file)


def test_a_deepspeed_file_as_people_save_it(file, tmp_path):
    config = {"bf16": {"enabled": "false"}, "fp16": {"enabled": "False"}, "zero_optimization": {"stage": "3"}}
    (tmp_path / "ds.json").write_text("\ufeff" + json.dumps(config | {"gradient_clipping": "Auto"}))
    recipe = load_recipe(file, ["scale.deepspeed=ds.json", "scale.zero='3'"])
    assert (recipe.train.precision, recipe.scale.zero, recipe.train.max_grad_norm) == ("fp32", 3, 1)
    (tmp_path / "ds.json").write_text('{"bf16": {"enabled": true},}')
    with pytest.raises(UserError, match=r"ds\.json is not valid JSON: .* line 1"):
        load_recipe(file, ["scale.deepspeed=ds.json"])


@pytest.mark.parametrize("path", sorted((ROOT / "pipelines").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_recipes_load(path):
    assert load_recipe(path).data.train


def test_a_users_mistake_exits_with_2(file):
    assert "did you mean 'lr'" in command("train", file, "train.lrr=1", status=2)


def test_help_and_the_driver_import_nothing_heavy():
    def loads(modules):
        script = f"import sys, {modules}; print(*sys.modules)"
        return set(
            subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
        )

    assert not {"pydantic", "pyarrow", "ray", "torch"} & loads("raytune_vlm.cli")
    assert not {"deepspeed", "transformers"} & loads("raytune_vlm.jobs.verbs.train, raytune_vlm.jobs.ray.trainer")
    assert "torch" not in loads("raytune_vlm.jobs.ray.datasets, raytune_vlm.tasks.chat.task")


def test_a_folder_belongs_to_one_recipe(file, tmp_path):
    def enter(*overrides):
        recipe = load_recipe(file, overrides)
        folder.refuse_another("settings", recipe.identity(), recipe.identity(changed_only=True))

    folder, recipe = RunFolder(str(tmp_path / "run")), load_recipe(file)
    earlier_release = {key: value for key, value in recipe.identity().items() if key != "train.ema"}
    folder.begin(earlier_release, {}, "")
    enter("scale.workers=4", "tracking.name=x", "data.cache=elsewhere", "data.train.0.path=moved.json")
    with pytest.raises(UserError, match=r"(?s)lora\.rank: was 8, now 4.*train\.ema"):
        enter("lora.rank=4", "train.ema=0.9")


def test_a_folder_of_the_users_own_files_is_not_taken(tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run's folder"):
        RunFolder(str(tmp_path)).refuse_another("settings", {}, {})


def test_a_live_lease_refuses_and_a_dead_one_does_not(tmp_path):
    folder = RunFolder(str(tmp_path))
    with folder.lease(), pytest.raises(UserError, match=f"in use by process {os.getpid()}"), folder.lease():
        pass
    dead = {"host": socket.gethostname(), "pid": os.getpid(), "started": 0, "expires": time.time() + 999}
    (tmp_path / "lease-dead.json").write_text(json.dumps(dead))
    (tmp_path / "lease-far.json").write_text(json.dumps(dead | {"host": "elsewhere", "expires": time.time() + 1}))
    with folder.lease():
        assert len(list(tmp_path.iterdir())) == 1
    assert not list(tmp_path.iterdir())
