"""Whatever a recipe or an override holds, it loads and saves faithfully or gets a message."""

import random
import re
import sys
import tomllib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from raytune_vlm import UserError, cli, kuberay, load_recipe
from raytune_vlm.credentials import holds_secret, without_secrets
from raytune_vlm.foreign_keys import OUR_KEYS
from raytune_vlm.settings import flatten, parse_yaml
from tests.harness import ROOT

SMALL = {"model": {"name": "org/model"}, "data": {"train": [{"path": "a.json", "format": "qa"}]}}
SECRET_URIS = [
    "s3://b/x.jsonl?access_key=hunter2&secret_key=hunter2",
    "abfs://box@account.example/x?sv=1&sig=hunter2",
    "s3://KEY:hunter2/hunter2@b/x.jsonl",
    "s3://KEY:7/hunter2@b/x.jsonl",
    "http://me:hunter2@hunter2@host:5000/a",
    "https://hunter2@host/a",
    "https://host/a?X-Amz-Signature=hunter2",
    "postgresql://me@host/db?Password=hunter2",
    "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2",
]


@pytest.mark.parametrize("uri", SECRET_URIS)
def test_a_secret_in_any_uri_is_refused_and_masked(uri):
    for key in ("output", "data.cache", "data.train.0.images", "model.name", "scale.deepspeed", "model.processor.a"):
        with pytest.raises(UserError, match="may not hold credentials") as error:
            load_recipe(SMALL, [f"{key}={uri}"])
        assert "hunter2" not in str(error.value)
    with pytest.raises(UserError, match="may not hold credentials"):
        kuberay(uri)
    assert re.fullmatch(r"at \w\S+ again", masked := without_secrets(f"at {uri} again")) and "hunter2" not in masked


def test_a_uri_without_a_secret_is_left_alone():
    uris = (
        "s3://b/a@2x.png?region=x&endpoint_override=h:9 hdfs://n:8020/a@b abfs://box@account/x s3://b/token=1/p?.json"
    )
    for uri in [*uris.split(), "postgresql://me@host:5432/db?sslkey=k", "http://[::1]:5000/a@b", "hf://a/b@main"]:
        assert not holds_secret(uri) and without_secrets(uri) == uri


@given(
    st.text(st.characters(codec="utf-8")) | st.from_regex(r"[-+]?[0-9._]{1,4}[eE:x][-+]?[0-9]{1,3}\n?", fullmatch=True)
)
@example("1e-4")
@example("1234e56")
@example("a\x85b\u2028 c")
def test_any_text_comes_back_from_a_saved_recipe(text):
    recipe = load_recipe(SMALL | {"tracking": {"name": text}})
    assert load_recipe(parse_yaml(recipe.to_yaml(), "")).tracking.name == text


def aliases(shape):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {shape % (f'*a{n},' * 10)}\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliases("[%s]"), "over 50,000 values"),
        (aliases("{<<: [%s]}"), "over 50,000 values"),
        ("a: " + "[" * 1000 + "]" * 1000, "64 levels deep"),
        ("a: &a [*a]", "inside what it names"),
        ("tracking: {name: 2026-13-01}", "put it in quotes"),
        ("a: " + "9" * 5000, "put it in quotes"),
        ("#" * 2_000_001, "the limit for YAML"),
    ],
    ids=range(7),
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_an_override_changes_one_place_of_an_alias(tmp_path):
    (tmp_path / "r.yaml").write_text("model: {name: a/b}\ndata: {train: &t [{path: a, format: qa}], test: *t}")
    data = load_recipe(tmp_path / "r.yaml", ["data.test.0.format=llava"]).data
    assert (data.train[0].format, data.test[0].format) == ("qa", "llava")


VALUES = [
    *("~", "0", "-1", "3", "0.5", "1e999", ".nan", "true", "x", "''", "[]", "{}", "[1]", "[x]", "[[]]", "[~]", "[1,2]"),
    *("[{}]", "{1: 2}", "{a: ~}", "{name: dpo}", "{~: 1}", "{name: []}", "{choice: [~]}", "{a: {grid: [1]}}", "dpo"),
    *("{zero_optimization: 1}", "{type: []}", "grpo", "gui", "graph", "document", "':'", ".:a", "json:loads", "<<: 1"),
    *("json:__name__", "2026-01-01", "2026-13-01", "!!binary /w==", "!!set {a}", "!!bool x", "!!omap [a: 1]", "? [a]"),
    *(r'"\0"', r'"\ud800"', r'"\UFFFFFFFF"', "*a", "&a [*a]", "a://[", "/", ".", "(", "a{99999999999}", "²", "'{'"),
    *("x" * 5000, "0x" + "f" * 5000, "(" * 999),
]
PARTS = ["0", "1", "²", "", "name", "a", "9" * 5000, "a." * 999]
KEYS = "train.phases.0.objective train.phases.0.sources tune.space.train.lr tune.space.objective eval.json_schema"


def fuzz(seed, rounds, folder):
    """Yields each case that gives neither a recipe that survives saving nor a message."""
    rng, files = random.Random(seed), sorted((ROOT / "pipelines").glob("*.yaml"))
    recipes = [load_recipe(file) for file in files]
    for _ in range(rounds):
        at, overrides = rng.randrange(len(files)), []
        if rng.random() < 0.2:
            text, place = files[at].read_text(), rng.random()
            cut = int(place * len(text))
            (source := folder / "r.yaml").write_text(text[:cut] + rng.choice(VALUES) + text[cut + rng.randrange(9) :])
        else:
            source = recipes[at].to_dict()
            keys = [key for key, _ in flatten(source)] + KEYS.split() * 3
            for parts in (rng.choice(keys).split(".") for _ in range(rng.choice([1, 1, 2]))):
                parts = rng.choice([parts, parts, parts, parts[: rng.randint(1, 3)], [*parts, rng.choice(PARTS)]])
                overrides.append(f"{'.'.join(parts)}={rng.choice(VALUES)}")
        try:
            recipe = load_recipe(source, overrides)
        except UserError:
            continue
        except Exception as error:
            yield files[at].name, overrides or source.read_text(), error
            continue
        try:
            assert load_recipe(parse_yaml(recipe.to_yaml(), "")).identity() == recipe.identity()
        except Exception as error:
            yield files[at].name, overrides or source.read_text(), error


def test_a_mangled_recipe_gets_a_message_and_never_a_traceback(tmp_path):
    assert not list(fuzz(0, 250, tmp_path))


def test_a_setting_of_trl_or_transformers_is_answered_with_our_key():
    with pytest.raises(UserError, match=r"(?s)'learning_rate'; here that is train\.lr\n.*use_vllm'; leave it out"):
        load_recipe(SMALL | {"train": {"learning_rate": 1, "use_vllm": True}})
    with pytest.raises(UserError, match=r"objective: .*'num_generations'; here that is objective\.rollouts"):
        load_recipe(SMALL, ["objective=grpo", "objective.num_generations=4"])
    for hint in set(OUR_KEYS.values()):
        objective = (re.findall(r"under (\w+)", hint) or ["dpo"])[0]
        with pytest.raises(UserError) as error:
            load_recipe(SMALL, [f"objective={objective}", f"{hint.split()[0]}=[[]]"])
        assert "unknown key" not in str(error.value), hint


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["raytune-vlm", *arguments])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    return ended.value.code


def test_the_last_line_holds_no_escape_code_or_secret(monkeypatch, capsys):
    assert run_command(monkeypatch, "check", "\x1b[2Jx?token=hunter2") == 2
    assert capsys.readouterr().err == "Error: there is no recipe file ?[2Jx?token=***\n"


def test_version(monkeypatch, capsys):
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_command(monkeypatch, "--version") == 0 and capsys.readouterr().out == f"raytune-vlm {release}\n"
