"""OpenAI's chat completions, from the base or from any sampler's weights."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jengine.data.chat import Renderer
from jengine.data.reply import Reply
from jengine.sampling.completion import Completion
from jengine.server.chat_messages import ChatRequest, chat_prompt, parse_chat
from jengine.server.http import error_fields, error_response
from jengine.server.paths import SAMPLER, SCHEME
from jengine.server.routes_sampling import saved_weights
from jengine.server.sampling import Generation
from jengine.server.service import Service
from jengine.server.snapshots import Weights

_CLIENT = "chat"


async def list_models(service: Service, body: bytes) -> dict[str, Any]:
    saved = [x for x in service.records.checkpoints() if x.path.type == SAMPLER]
    saved = [
        x for x in saved if (run := service.records.run(x.path.run_id)) and service.served.is_called(run.base_model)
    ]
    made = {service.served.names[0]: 0} | {str(x.path): int(x.time) for x in saved}
    models = [{"id": name, "object": "model", "created": when, "owned_by": "local"} for name, when in made.items()]
    return {"object": "list", "data": models}


async def chat_completions(service: Service, body: bytes) -> Response:
    chat = parse_chat(body)
    with contextlib.ExitStack() as stack:
        generation = service.sampling.open(_CLIENT, len(body), _weights(service, chat.model))
        stack.callback(service.sampling.close, generation)
        prompt = await asyncio.to_thread(chat_prompt, chat, service.served)
        settings = service.served.settings(chat, len(prompt.ids), chat.n)
        service.sampling.start(generation, prompt, chat.n, stop_strings=chat.stop_strings, **settings)
        assert service.served.renderer is not None
        return _ChatResponse(chat, generation, service.served.renderer, stack.pop_all())


def _weights(service: Service, model: str) -> Weights | None:
    if model.startswith(SCHEME):
        return saved_weights(service, *service.loadable(model))
    service.served.check_name(model)
    return None


class _ChatResponse(Response):
    """It stops the sampling as soon as the client goes away, with or without streaming."""

    def __init__(
        self, chat: ChatRequest, generation: Generation, renderer: Renderer, stack: contextlib.ExitStack
    ) -> None:
        self._chat, self._generation, self._stack = chat, generation, stack
        self._replies = [Reply(renderer, chat.stop_strings) for _ in range(chat.n)]
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": chat.model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._stack:
            # The body has been read, so the next message can only tell of a disconnection.
            tasks = [asyncio.ensure_future(x) for x in (self._respond(scope, send), receive())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    async def _respond(self, scope: Scope, send: Send) -> None:
        response: Response
        try:
            if self._chat.stream:
                await self._generation.next_change()  # Until the first token, a refusal can still have its status.
                response = StreamingResponse(self._events(), media_type="text/event-stream")
            else:
                response = JSONResponse(self._whole(await self._generation.result()))
        except Exception as error:
            response = error_response(error)
        await response(scope, asyncio.Future, send)  # `__call__` listens to the client, so this hears nothing.

    def _whole(self, completions: list[Completion]) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": self._rest(index, x)},
                "finish_reason": _why(x),
            }
            for index, x in enumerate(completions)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def _events(self) -> AsyncIterator[str]:
        generation, running = self._generation, list(range(self._chat.n))
        yield "".join(self._delta(index, {"role": "assistant", "content": ""}) for index in running)
        while running:
            for index in list(running):
                if (completion := generation.completions[index]) is not None:
                    running.remove(index)
                    yield self._delta(index, {"content": self._rest(index, completion)}, _why(completion))
                elif piece := self._replies[index].so_far(generation.tokens[index]):
                    yield self._delta(index, {"content": piece})
            try:
                if running:
                    await generation.next_change()
            except Exception as error:
                yield _event(error_fields(error))
                return
        if self._chat.stream_options.include_usage:
            yield self._chunk(choices=[], usage=self._usage())
        yield "data: [DONE]\n\n"

    def _rest(self, index: int, completion: Completion) -> str:
        return self._replies[index].rest(completion.tokens.tolist(), stopped=completion.stopped)

    def _delta(self, index: int, delta: dict[str, str], finish_reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> str:
        return _event(self._head | {"object": "chat.completion.chunk", **fields})

    def _usage(self) -> dict[str, int]:
        read, written = len(self._generation.request["ids"]), sum(map(len, self._generation.tokens))
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _why(completion: Completion) -> str:
    return "stop" if completion.stopped else "length"


def _event(fields: dict[str, Any]) -> str:
    return f"data: {json.dumps(fields)}\n\n"
