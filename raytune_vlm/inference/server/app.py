"""The routes, and a request's way from its bytes to its job."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from raytune_vlm.inference.inputs import Input, Prompt
from raytune_vlm.inference.predictor import Predictor
from raytune_vlm.inference.server import access, asking
from raytune_vlm.inference.server.batching import Batcher, Event, Job, Written
from raytune_vlm.inference.server.errors import ApiError, explain
from raytune_vlm.inference.server.replies import Reply
from raytune_vlm.inference.server.requests import MAX_BODY_BYTES, Body, ChatRequest, PredictRequest
from raytune_vlm.inference.sharing import SharedWeights

MAX_REQUESTS = 128  # that are being read, waiting or being answered
CHAT, PREDICT, MODELS = "/v1/chat/completions", "/v1/predict", "/v1/models"
B = TypeVar("B", bound=Body)
Listen = Callable[[], Awaitable[Any]]


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, since an error may quote half a character."""
    return Response(json.dumps(value), status, media_type="application/json")


async def _content(request: Request) -> bytes:
    declared, content = request.headers.get("content-length", ""), bytearray()
    too_large = ApiError(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", None, "request_too_large", 413)
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    async for piece in request.stream():
        content += piece
        if len(content) > MAX_BODY_BYTES:
            raise too_large
    return bytes(content)


def _parse(content: bytes, kind: type[B]) -> tuple[B, Any]:
    """The body, checked and as it was sent."""
    try:
        return kind.model_validate(given := json.loads(content)), given
    except ValidationError as error:
        raise explain(error) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body cannot be read as JSON: {error}", None, "invalid_json") from None


async def _events(reply: Reply, first: Written, listen: Listen) -> AsyncIterator[str]:
    try:
        while True:
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply.chunks(first))
            if reply.finished:
                break
            first = await listen()
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    yield "data: [DONE]\n\n"


class Server:
    """An ASGI application. It loads the models at once. `key_digest` is from `access.key_digest`."""

    def __init__(self, predictors: Mapping[str, Predictor], key_digest: str | None = None) -> None:
        self.predictors, self.weights = predictors, SharedWeights()
        for predictor in predictors.values():
            self.weights.add(predictor.model)
            getattr(predictor.task, "tokeniser", None)  # it loads on first use, and several threads use it
        self._key_digest, self._created, self._open = key_digest, int(time.time()), 0
        self.batcher = Batcher()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            self.batcher.stop()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "http":
            self._open += 1
            try:
                await self._route(Request(scope, receive), lambda response: response(scope, receive, send))
            except ApiError as error:
                await _json(error.body(), error.status)(scope, receive, send)
            except ClientDisconnect:
                pass
            finally:
                self._open -= 1

    async def _route(self, request: Request, respond: Callable[[Response], Awaitable[None]]) -> None:
        access.admit(self._key_digest, request.headers.get("authorization", ""), request.headers.get("host", ""))
        if self._open > MAX_REQUESTS:
            raise ApiError(f"the server has {MAX_REQUESTS} requests already; try again", None, "overloaded", 503)
        method, path = request.method, request.scope["path"].rstrip("/")
        if (method, path) == ("POST", CHAT):
            await self._chat(request, respond)
        elif (method, path) == ("POST", PREDICT):
            await respond(await self._predict(request))
        elif (method, path) == ("GET", MODELS):
            await respond(_json({"object": "list", "data": list(map(self._card, self.predictors))}))
        elif method == "GET" and path.startswith(f"{MODELS}/"):
            await respond(_json(self._card(path.removeprefix(f"{MODELS}/"))))
        else:
            routes = f"POST {CHAT}, POST {PREDICT} and GET {MODELS}"
            raise ApiError(f"there is no {method} {path:.200}, only {routes}", None, "unknown_url", 404)

    def _predictor(self, name: str, route: str | None = None) -> Predictor:
        if name not in self.predictors:
            served = ", ".join(self.predictors)
            raise ApiError(f"there is no '{name:.200}'; this server has {served}", "model", "model_not_found", 404)
        if route not in (None, own := CHAT if self.predictors[name].task.writes_text else PREDICT):
            raise ApiError(f"'{name}' answers at POST {own}", "model", "invalid_value")
        return self.predictors[name]

    def _card(self, name: str) -> dict[str, Any]:
        task = self._predictor(name).task.name
        return {"id": name, "object": "model", "created": self._created, "owned_by": "raytune-vlm", "task": task}

    @asynccontextmanager
    async def _job(
        self, request: Request, predictor: Predictor, inputs: list[Input], **how: Any
    ) -> AsyncIterator[Listen]:
        """Gives the function that waits for the job's next event. A client that leaves stops its answers."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event | ClientDisconnect]()

        def tell(event: Event) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def listen() -> Any:
            if isinstance(event := await events.get(), Exception):
                raise event
            return event

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            events.put_nowait(ClientDisconnect())

        job, watcher = Job(predictor, inputs, tell, **how), asyncio.create_task(watch())
        self.batcher.submit(job)
        try:
            yield listen
        finally:
            job.closed = True
            watcher.cancel()

    async def _chat(self, request: Request, respond: Callable[[Response], Awaitable[None]]) -> None:
        body, given = await asyncio.to_thread(_parse, await _content(request), ChatRequest)
        predictor = self._predictor(body.model, CHAT)
        asked = await asyncio.to_thread(asking.input_of, body, given.get("tools") or [], predictor.task)
        reply, how = Reply(body, predictor.task), {"sampling": asking.sampling_of(body), "streams": body.stream}
        async with self._job(request, predictor, [asked], format="messages", **how) as listen:
            if body.stream:  # its status waits for the first token, so that a bad prompt is still a 400
                events, headers = _events(reply, await listen(), listen), {"cache-control": "no-cache"}
                await respond(StreamingResponse(events, headers=headers, media_type="text/event-stream"))
            else:
                await respond(_json(reply.whole([await listen() for _ in range(body.n)])))

    async def _predict(self, request: Request) -> Response:
        body, _ = await asyncio.to_thread(_parse, await _content(request), PredictRequest)
        predictor = self._predictor(body.model, PREDICT)
        async with self._job(request, predictor, list(map(Prompt, body.inputs))) as listen:
            data = [{"index": one.input, "prediction": one.value} for one in await listen()]
        return _json({"object": "list", "model": body.model, "data": data})
