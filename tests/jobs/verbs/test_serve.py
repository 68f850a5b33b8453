"""The command `serve`, on Ray Serve."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from typer.testing import CliRunner

import raytune_vlm
from raytune_vlm import UserError, load_predictor
from raytune_vlm.cli import app
from raytune_vlm.inference import Prompt, SamplingParams
from tests.harness import assert_ends, finish, start_command, write_recipe
from tests.inference.served import asking, client_at
from tests.services import free_port


@pytest.mark.ray
def test_it_serves_on_loopback_and_finishes_its_answers_when_stopped(recipe_for, tmp_path, monkeypatch):
    recipe, port = write_recipe(recipe_for("llama"), tmp_path / "tiny.yaml"), free_port()
    monkeypatch.setenv("RAYTUNE_VLM_API_KEY", "open-sesame")
    process = start_command("serve", recipe, "eval.max_new_tokens=6", "--port", port)
    try:
        predictor = load_predictor(recipe, ["eval.max_new_tokens=6"])
        expected = [predictor.predict([Prompt("what")], SamplingParams(1, seed=at))[0].value for at in range(32)]
        said = []
        assert any(said.append(line) or line.startswith("Serving at") for line in process.stdout), said
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {one.laddr.ip for p in family for one in p.net_connections() if one.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        with pytest.raises(openai.AuthenticationError):
            client_at(port).models.list()
        client, request = client_at(port, "open-sesame"), {"model": "tiny", "messages": asking("what")}
        with ThreadPoolExecutor(32) as pool:
            replies = pool.map(lambda at: client.chat.completions.create(**request, temperature=1, seed=at), range(32))
            assert [one.choices[0].message.content for one in replies] == expected
        long = {"type": "json_schema", "json_schema": {"name": "long", "schema": {"const": "red " * 150}}}
        stream = client.chat.completions.create(**request, response_format=long, max_tokens=999, stream=True)
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "stop"
        assert "Stopping" in finish(process, timeout=90)
    finally:
        process.kill()
    assert_ends(family)


def test_what_cannot_be_served_is_said_before_ray_starts(recipe_for, tmp_path, monkeypatch):
    monkeypatch.delenv("RAYTUNE_VLM_API_KEY", raising=False)
    recipe = write_recipe(recipe_for("llama"), tmp_path / "tiny.yaml")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen"):
        raytune_vlm.serve(recipe, port=taken.getsockname()[1])
    for words, message in [
        ([recipe, recipe], "served as 'tiny'"),
        ([str(tmp_path)], "not a run's folder"),
        (["eval.max_new_tokens=2"], "at least one run"),
        ([recipe, "eval.max_tokens=2"], "max_new_tokens"),
        ([recipe, "--host", "0.0.0.0"], "RAYTUNE_VLM_API_KEY"),
        ([recipe, "--replicas", "0"], "--replicas"),
    ]:
        error = CliRunner().invoke(app, ["serve", *words]).exception
        assert isinstance(error, UserError) and message in str(error)
