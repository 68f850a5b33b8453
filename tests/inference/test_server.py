"""The server against OpenAI's client, and against the Predictor."""

import http.client
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from PIL import Image

from raytune_vlm import UserError, load_predictor
from raytune_vlm.inference import Prompt, SamplingParams
from raytune_vlm.inference.server import access, app, requests
from raytune_vlm.lm import generate
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from tests import graphs, published
from tests.harness import ROOT, fit, join_group
from tests.inference.served import asking, data_url, script, serving
from tests.services import wait_until

STORED = ROOT / "tests/stored"
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}}
WORDS = "what", "which colour", "top", "what is the colour"


@pytest.fixture(scope="module")
def client(recipe_for):
    recipes = {
        "eyes": recipe_for(),
        "text": recipe_for("llama") | {"chat": {"max_length": 64}},
        "tools": recipe_for("llama") | {"chat": {"template": published.source("qwen3")}},
    }
    with serving({name: load_predictor(recipe) for name, recipe in recipes.items()}) as made:
        yield made


@pytest.fixture(scope="module")
def pictures(recipe_for):
    return sorted(Path(recipe_for()["data"]["validation"][0]["path"]).parent.glob("validation-*.png"))


def whole(client, stream, **request):
    """A reply, put together by the client if it is streamed."""
    if not stream:
        return client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def refused(client, status=400, **request):
    with pytest.raises(openai.APIStatusError) as caught:
        client.post("/chat/completions", cast_to=object, body={"model": "eyes", "messages": asking("what")} | request)
    assert caught.value.status_code == status and caught.value.body.keys() == {"message", "type", "param", "code"}
    return caught.value


def raw(client, body=b"", headers=(), method="POST", path=app.CHAT):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=20)
    connection.request(method, path, body, dict(headers))
    return (response := connection.getresponse()).status, response.read().decode()


@pytest.fixture
def gate(client, monkeypatch):
    """Holds the first batch until `count` requests have come. Gives each batch's size."""

    def hold(name, count):
        predictor, sizes = client.server.predictors[name], []
        finish = predictor.finish

        def held(items, drafts):
            sizes.append(len(items))
            if not sizes[1:]:
                wait_until(lambda: len(client.server.batcher._waiting) + len(items) >= count, "the requests", 20)
            return finish(items, drafts)

        monkeypatch.setattr(predictor, "finish", held)
        return sizes

    return hold


def test_32_clients_at_once_get_the_answers_of_predict(client, pictures, recipe_for, gate):
    asked = [(WORDS[at % 4], pictures[at % 3]) for at in range(32)]
    sampling = [SamplingParams(at % 3 / 2, 0.9, 1 + at % 2, at, "e" if at % 5 else (), 2 + at % 7) for at in range(32)]
    alone = load_predictor(recipe_for())
    expected = [
        alone.predict([Prompt(text, [file])], own)[0] for (text, file), own in zip(asked, sampling, strict=True)
    ]
    sizes = gate("eyes", 32)

    def ask(at):
        options = {name: getattr(sampling[at], name) for name in ("temperature", "top_p", "n", "seed", "stop")}
        limit = {("max_tokens", "max_completion_tokens")[at % 2]: sampling[at].max_new_tokens}
        return whole(client, at % 3 == 1, model="eyes", messages=asking(*asked[at]), **options, **limit)

    with ThreadPoolExecutor(32) as pool:
        for reply, one in zip(pool.map(ask, range(32)), expected, strict=True):
            found = [(choice.message.content, choice.finish_reason) for choice in reply.choices]
            assert found == [(answer.text, answer.finish_reason) for answer in one.completions]
            counts = one.completions[0].prompt_tokens, sum(answer.completion_tokens for answer in one.completions)
            usage = reply.usage
            assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))
    assert sum(sizes) == 32 and len(sizes) <= 2 and len({one.value for one in expected}) > 16


def test_a_stream_has_openais_events(client):
    request = {"model": "text", "messages": asking("what"), "n": 2, "stream": True}
    _, text = raw(client, json.dumps(request | {"stream_options": {"include_usage": True}}))
    *events, done, end = text.split("\n\n")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (done, end, last["choices"], last["usage"]["completion_tokens"]) == ("data: [DONE]", "", [], 8)
    assert len({one["id"] for one in [*chunks, last]}) == 1 and last["object"] == "chat.completion.chunk"
    for index in (0, 1):
        own = [choice for one in chunks for choice in one["choices"] if choice["index"] == index]
        assert own[0]["delta"]["role"] == "assistant" and own[-1]["delta"] == {} and len(own) > 3
        assert [one["finish_reason"] for one in own] == [None] * (len(own) - 1) + ["length"]
    assert "usage" not in raw(client, json.dumps(request))[1]


def test_draws_differ_unless_a_seed_is_given(client):
    def draws(**seed):
        request = {"model": "text", "messages": asking("what"), "temperature": 2, "max_tokens": 8, **seed}
        return {client.chat.completions.create(**request).choices[0].message.content for _ in range(3)}

    assert len(draws()) > 1 and len(draws(seed=3)) == len(draws(top_p=0)) == 1


def test_a_conversation_is_read_as_a_record_is(client, pictures):
    turns = [{"role": "developer", "content": "be red"}, *asking("what", pictures[0], detail="high")]
    turns += [{"role": "assistant", "content": "red", "refusal": None}, *asking("top", pictures[1])]
    idle = {"frequency_penalty": 0, "logprobs": False, "user": "me", "stop": None, "response_format": {"type": "text"}}
    reply = client.chat.completions.create(model="eyes", messages=turns, **idle)
    texts = "be red", "<image>what", "red", "<image>top"
    record = {"messages": [one | {"content": text} for one, text in zip(turns, texts, strict=True)]}
    (expected,) = client.server.predictors["eyes"].predict([record | {"images": list(map(str, pictures[:2]))}])
    assert reply.choices[0].message.content == expected.value
    assert reply.usage.prompt_tokens == expected.completions[0].prompt_tokens


def test_low_detail_shrinks_an_image(client, tmp_path, monkeypatch):
    Image.new("RGB", (1024, 600), "red").save(file := tmp_path / "large.png")
    sizes, task = [], client.server.predictors["eyes"].task
    row = task.conversation_row
    monkeypatch.setattr(task, "conversation_row", lambda c, shown, name: sizes.append(shown[0].width) or row(c, shown))
    for detail in ("low", "auto"):
        client.chat.completions.create(model="eyes", messages=asking("what", file, detail=detail))
    assert sizes == [512, 1024]


def test_answers_keep_to_a_response_format(client):
    class Colour(pydantic.BaseModel):
        red: bool

    request = {"model": "text", "messages": asking("what"), "temperature": 1, "seed": 0, "n": 3}
    reply = client.chat.completions.parse(**request, response_format=Colour, max_tokens=30)
    assert [type(one.message.parsed) for one in reply.choices] == [Colour] * 3
    reply = client.chat.completions.create(**request, response_format={"type": "json_object"})
    assert all(one.message.content.startswith("{") for one in reply.choices)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request, response_format=Colour, max_tokens=2)


@pytest.mark.parametrize("stream", [False, True])
def test_calls_and_thoughts_are_taken_out_of_the_text(client, monkeypatch, stream):
    predictor = client.server.predictors["tools"]
    calls = [{"type": "function", "function": {"name": "look", "arguments": {"at": at}}} for at in ("sky", "sea")]
    turns = [Turn("user", [Text("what")]), Turn("assistant", [Text("Wait <a bit.")], calls)]
    script(
        monkeypatch,
        predictor,
        "<think>Up.</think>" + (text := predictor.task.tokeniser.template.render(Conversation(turns)).target),
    )
    request = {"model": "tools", "messages": asking("what"), "tools": [TOOL], "max_tokens": 300}
    (choice,) = (first := whole(client, stream, **request)).choices
    message = choice.message
    assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", "Wait <a bit.", "Up.")
    found = [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls]
    assert found == [("look", {"at": "sky"}), ("look", {"at": "sea"})]

    (choice,) = (plain := whole(client, stream, **request, tool_choice="none")).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", text, None)
    assert plain.usage.prompt_tokens < first.usage.prompt_tokens

    script(monkeypatch, predictor, "blue")
    results = [{"role": "tool", "tool_call_id": one.id, "content": "blue"} for one in message.tool_calls]
    last = whole(client, stream, **request | {"messages": [*asking("what"), message, *results]})
    assert last.choices[0].message.content == "blue" and len({one.id for one in message.tool_calls}) == 2
    assert last.usage.prompt_tokens > first.usage.prompt_tokens + first.usage.completion_tokens


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


@pytest.mark.parametrize(
    ("request_", "param", "said"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty", "does not support"),
        ({"logprobs": True}, "logprobs", "does not support"),
        ({"top_k": 4}, "top_k", "does not support"),
        ({"temperature": 3}, "temperature", "2"),
        ({"n": requests.MAX_CHOICES + 1}, "n", "16"),
        ({"max_tokens": requests.MAX_TOKENS + 1}, "max_tokens", "8192"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", "differs"),
        ({"stop": ""}, "stop[0]", "at least 1"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": None}, "messages", "required"),
        ({"messages": ["what"]}, "messages[0]", "JSON object"),
        ({"messages": [{"role": "user"}]}, "messages[0]", "no `content`"),
        ({"messages": [{"role": "user", "content": "a", "name": "Ann"}]}, "messages[0]", "`name`"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type", "image_url"),
        ({"messages": [*asking("what"), {"role": "assistant", "content": "It"}]}, "messages", "cannot be continued"),
        ({"messages": asking(" ")}, "messages", "empty"),
        ({"messages": asking("what", "data:image/png;base64,AAAA"), "stream": True}, "messages", "not a PNG"),
        ({"messages": asking("what", *["data:;base64,AAAA"] * 17)}, "messages", "16 images"),
        ({"messages": asking("a" * requests.MAX_CHARACTERS)}, None, "1,000,000 characters"),
        ({"messages": asking("what is " * 99), "model": "text"}, "messages", "chat.max_length"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice", "cannot be forced"),
        ({"tools": [TOOL], "parallel_tool_calls": False}, "parallel_tool_calls", "one call"),
        ({"tools": [TOOL | {"function": {"name": "a", "strict": True}}]}, "tools[0].function.strict", "not support"),
        ({"tools": [TOOL], **schema({"type": "object"})}, "tools", "JSON Schema"),
        (schema({"type": "array", "uniqueItems": True}), "response_format.json_schema.schema", "uniqueItems"),
        (schema({"$ref": "other.json"}), "response_format.json_schema.schema", "leaves the schema"),
        ({"history": []}, "history", "does not read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, request_, param, said):
    error = refused(client, **request_)
    assert error.param == param and said in error.body["message"]


def test_no_file_or_address_is_opened(client, pictures):
    for url in (str(pictures[0]), pictures[0].as_uri(), f"{client.base_url}models"):
        assert refused(client, messages=asking("what", url)).param == "messages[0].content[0].image_url.url"
    for file in (pictures[0], pictures[0].with_name("absent.png")):
        assert "no file is read" in refused(client, messages=asking(f"<img>{file}</img> what")).message


def test_bodies_and_routes_fail_in_openais_shape(client):
    assert [one.id for one in client.models.list()] == ["eyes", "text", "tools"]
    assert client.models.retrieve("text").task == "chat" and refused(client, 404, model="a").code == "model_not_found"
    half = json.dumps({"model": "text", "messages": asking("\ud83d")})
    large = {"content-length": str(requests.MAX_BODY_BYTES + 1)}
    found = [raw(client, body) for body in (b"{", b"[]", b"\xff", b"[" * 10**5, half)]
    found += [
        raw(client, headers=large),
        raw(client, iter([b" " * (1 << 20)] * 33)),
        raw(client, path="/v1/embeddings"),
    ]
    assert [status for status, _ in found] == [400] * 5 + [413, 413, 404]
    assert all(json.loads(text)["error"]["message"] for _, text in found)
    assert raw(client, ("\ufeff" + json.dumps({"model": "text", "messages": asking("é")})).encode())[0] == 200


def test_a_key_is_needed_where_one_is_set_or_others_can_connect(client, monkeypatch):
    assert raw(client, headers={"host": "other.test"}, method="GET", path=app.MODELS)[0] == 403
    monkeypatch.delenv(access.KEY_VARIABLE, raising=False)
    assert access.key_digest("localhost") is access.key_digest("::1") is None
    with pytest.raises(UserError, match=access.KEY_VARIABLE):
        access.key_digest("0.0.0.0")
    monkeypatch.setenv(access.KEY_VARIABLE, "")
    with pytest.raises(UserError, match="not empty"):
        access.key_digest("localhost")
    monkeypatch.setenv(access.KEY_VARIABLE, "open-sesame")
    with serving({}, access.key_digest("0.0.0.0")) as other:
        assert refused(other, 401).code == "invalid_api_key"
        assert other.with_options(api_key="open-sesame").models.list().data == []


def test_a_request_that_fails_spoils_no_other_in_its_batch(client, gate, monkeypatch):
    sizes, choose = gate("text", 4), generate.choose

    def failing(logits, drafts):
        if any(draft.params.seed == 13 for draft in drafts):
            raise MemoryError
        return choose(logits, drafts)

    monkeypatch.setattr(generate, "choose", failing)
    body = {"model": "text", "messages": asking("what")}
    with ThreadPoolExecutor(5) as pool:
        first = pool.submit(raw, client, json.dumps(body))
        wait_until(lambda: sizes, "the first request", 20)
        bodies = [body, body | {"seed": 13}, body | {"messages": asking(" ")}]
        statuses = [status for status, _ in pool.map(lambda one: raw(client, json.dumps(one)), bodies)]
    assert first.result()[0] == 200 and statuses == [200, 500, 400] and sizes == [1, 2, 1, 1]


def test_a_client_that_leaves_stops_its_answer_and_a_full_server_says_so(client, monkeypatch):
    left, seen, choose = threading.Event(), set(), generate.choose

    def paused(logits, drafts):
        seen.update(drafts)
        assert len(drafts[0].ids) < 8 or left.wait(20)
        return choose(logits.index_fill(1, torch.tensor(drafts[0]._detokeniser.stop_ids), -1e9), drafts)

    monkeypatch.setattr(generate, "choose", paused)
    monkeypatch.setattr(app, "MAX_REQUESTS", 1)
    with client.chat.completions.create(model="text", messages=asking("what"), max_tokens=200, stream=True) as stream:
        next(stream)
        assert refused(client, 503).code == "overloaded"
    wait_until(lambda: not client.server._open, "the request to close", 20)
    left.set()
    (draft,) = seen
    wait_until(lambda: draft.completion, "the answer to end", 20)
    assert len(draft.ids) <= 10


@pytest.mark.slow
def test_adapters_share_their_base_and_keep_their_own_answers(recipe, pictures):
    changes = {"a": ["lora.rank=2"], "b": ["lora.targets=[v_proj]", "model.parts.projector=full"]}
    quick = "train.max_steps=2", "train.lr=0.1", "eval.before=false"
    runs = {name: fit(recipe, *quick, *own).folder for name, own in changes.items()} | {"base": recipe}
    sampling = SamplingParams(max_new_tokens=8)
    expected = [load_predictor(run).predict([Prompt("what", pictures[:1])], sampling)[0].value for run in runs.values()]
    with serving({name: load_predictor(run) for name, run in runs.items()}) as client, ThreadPoolExecutor(6) as pool:

        def ask(name):
            reply = client.chat.completions.create(model=name, messages=asking("what", pictures[0]), max_tokens=8)
            return reply.choices[0].message.content

        assert list(pool.map(ask, [*runs] * 2)) == expected * 2 and len(set(expected)) == 3
    models = [list(one.model.parameters()) for one in client.server.predictors.values()]
    frozen = [{one.data_ptr() for one in own if not one.requires_grad} for own in models]
    assert frozen[1] < frozen[0] == frozen[2]
    assert client.server.weights.held == sum({one.data_ptr(): one.nbytes for own in models for one in own}.values())


def test_a_gui_model_answers_with_its_action(tmp_path, monkeypatch):
    recipe = Path(shutil.copytree(STORED / "gui-v1", tmp_path / "gui"), "recipe.yaml")
    steps = f"data.train=[{{path: {recipe.parent}/steps.jsonl, format: steps, action_space: phone}}]"
    finder, agent = load_predictor(recipe), load_predictor(recipe, [steps])
    request = {"messages": asking("the top", screen := recipe.parent / "images/train-0.png"), "max_tokens": 99}
    with serving({"finder": finder, "agent": agent}) as client:
        message = client.chat.completions.create(model="agent", messages=request["messages"]).choices[0].message
        assert (message.content, message.actions) == (agent.predict([Prompt("the top", [screen])])[0].value, None)
        script(monkeypatch, finder, "[250, 500]")
        click = {"action": "CLICK", "value": None, "position": [0.25, 0.5], "pixels": [28, 42]}
        assert whole(client, False, model="finder", **request).choices[0].message.actions == [click]
        script(monkeypatch, agent, "{'action': 'TAP', 'value': None, 'position': [250, 500]}")
        first = whole(client, True, model="agent", **request)
        actions = first.choices[0].message.actions
        assert actions == [click | {"action": "TAP"}]
        second = whole(
            client, False, model="agent", **request, extra_body={"history": [actions[0] | {"image": data_url(screen)}]}
        )
        assert second.usage.prompt_tokens > first.usage.prompt_tokens
        history = [actions[0] | {"image": str(screen)}]
        assert "no file is read" in refused(client, model="agent", **request, history=history).message
        assert "one user message" in refused(client, model="agent").message
        assert refused(client, model="agent", **request, tools=[TOOL]).param == "tools"


def test_a_document_model_gets_its_ocr_with_the_request(tmp_path):
    folder = STORED / "document-v1"
    predictor = load_predictor(folder / "recipe.yaml", [f"data.cache={tmp_path}"])
    request = {"model": "cream", "messages": asking("Which shop?", folder / "receipt.png")}
    with serving({"cream": predictor}) as client:
        reply = whole(client, True, **request, extra_body={"ocr": (folder / "receipt.tsv").read_text()})
        assert (
            reply.choices[0].message.content
            == predictor.predict([Prompt("Which shop?", [folder / "receipt.png"])])[0].value
        )
        assert whole(client, False, **request, extra_body={"ocr": ""}).usage.completion_tokens
        assert "`ocr`" in refused(client, **request).message
        assert "no file is read" in refused(client, **request, ocr=str(folder / "receipt.tsv")).message


@pytest.mark.slow
def test_a_graph_model_has_a_route_of_its_own(home, tmp_path):
    join_group(home)
    run = fit(graphs.coloured_recipe(tmp_path), "train.max_steps=1", "eval.before=false")
    records = {(one := json.loads(line))["id"]: one for line in (tmp_path / "graphs.jsonl").read_text().splitlines()}
    inputs = [records[one["id"]] for one in run.predictions()]
    with serving({"graphs": load_predictor(run.folder)}) as client:
        data = client.post("/predict", cast_to=object, body={"model": "graphs", "inputs": inputs})["data"]
        assert [one["index"] for one in data] == list(range(len(inputs)))
        assert [one["prediction"] for one in data] == pytest.approx(
            [p["prediction"] for p in run.predictions()], abs=1e-5
        )
        assert "POST /v1/predict" in refused(client, model="graphs").message
        with pytest.raises(openai.BadRequestError, match="input 2 of 2"):
            client.post("/predict", cast_to=object, body={"model": "graphs", "inputs": [inputs[0], {"nodes": 3}]})
