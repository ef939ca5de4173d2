"""The table of routes."""

import sqlite3
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from jengine.errors import JengineError
from jengine.server import messages, wire
from jengine.server import routes_chat as chat
from jengine.server import routes_records as records
from jengine.server import routes_sampling as sampling
from jengine.server import routes_training as training
from jengine.server.http import HEALTH, Gate, error_response
from jengine.server.refusal import Refusal
from jengine.server.service import STOPPING, Service

_POLL_SECONDS = 20  # The SDK asks again at once, and gives a poll 45 seconds.
_CHECKPOINT = "/api/v1/training_runs/{run_id}/checkpoints/{type_}/{name}"
Handler = Callable[..., Awaitable[dict[str, Any] | Response]]


async def retrieve_future(service: Service, body: bytes) -> Response:
    request_id = messages.parse(messages.OfRequest, body).request_id
    if result := await service.futures.wait(request_id, _POLL_SECONDS):
        return Response(result.content, media_type=result.media_type)
    if request_id in service.futures:
        service.keep_alive(request_id)
        return JSONResponse({"queue_state": "active"}, 408)
    raise Refusal(
        f"no result of {request_id!r} is held: the server has restarted, or the result has expired",
        410 if sampling.SAMPLE in request_id else 404,  # After 410, the SDK samples again.
    )


# Each takes the Service, the body and the path's parameters.
ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", HEALTH): records.health,
    ("GET", "/api/v1/get_server_capabilities"): records.capabilities,
    ("POST", "/api/v1/client/config"): records.client_config,
    ("POST", "/api/v1/client/dynamic_config"): records.dynamic_config,
    ("POST", "/api/v1/telemetry"): records.telemetry,
    ("POST", "/api/v1/create_session"): records.create_session,
    ("POST", "/api/v1/session_heartbeat"): records.heartbeat,
    ("POST", "/api/v1/sessions/{session_id}/finish"): records.finish_session,
    ("POST", "/api/v1/create_model"): training.create_model,
    ("POST", "/api/v1/load_weights"): training.load_weights,
    ("POST", "/api/v1/get_info"): training.get_info,
    ("POST", "/api/v1/forward_backward"): training.in_sequence(training.forward_backward, wire.place_of_pass),
    ("POST", "/api/v1/optim_step"): training.in_sequence(training.optim_step),
    ("POST", "/api/v1/save_weights"): training.in_sequence(training.save_weights),
    ("POST", "/api/v1/save_weights_for_sampler"): training.in_sequence(training.save_weights_for_sampler),
    ("POST", "/api/v1/save_weights_external"): training.in_sequence(training.save_weights_external),
    ("POST", "/api/v1/create_sampling_session"): sampling.create_sampling_session,
    ("GET", "/api/v1/samplers/{sampler_id}"): sampling.get_sampler,
    ("POST", "/api/v1/asample"): sampling.asample,
    ("POST", "/api/v1/cancel_future"): sampling.cancel_future,
    ("POST", "/api/v1/retrieve_future"): retrieve_future,
    ("GET", "/api/v1/sessions/{session_id}"): records.get_session,
    ("GET", "/api/v1/training_runs/{run_id}"): records.get_run,
    ("GET", "/api/v1/training_runs/{run_id}/checkpoints"): records.checkpoints_of_run,
    ("POST", "/api/v1/weights_info"): records.weights_info,
    ("DELETE", _CHECKPOINT): records.delete_checkpoint,
    ("PUT", f"{_CHECKPOINT}/ttl"): records.set_ttl,
    ("GET", "/v1/models"): chat.list_models,
    ("POST", "/v1/chat/completions"): chat.chat_completions,
}
# Each takes the Service and the Page that the query asks for.
LISTS: dict[str, Handler] = {
    "/api/v1/sessions": records.list_sessions,
    "/api/v1/training_runs": records.list_runs,
    "/api/v1/checkpoints": records.list_checkpoints,
}


def make_app(service: Service, key: str) -> ASGIApp:
    def route(method: str, path: str, handler: Handler, read: Callable[[Request], Awaitable[Any]]) -> Route:
        async def respond(request: Request) -> Response:
            given = await read(request)
            if service.stopping and handler is not retrieve_future:
                raise Refusal(STOPPING, 503)
            reply = await handler(service, given, **request.path_params)
            return reply if isinstance(reply, Response) else JSONResponse(reply)

        return Route(path, respond, methods=[method])

    routes = [route(method, path, handler, Request.body) for (method, path), handler in ROUTES.items()]
    routes += [route("GET", path, handler, _page) for path, handler in LISTS.items()]
    handlers: dict[Any, Any] = dict.fromkeys((JengineError, ClientDisconnect, sqlite3.Error), _refused)
    return Gate(Starlette(routes=routes, exception_handlers=handlers | {404: _no_route, 405: _no_route}), key)


async def _page(request: Request) -> messages.Page:
    return messages.parse(messages.Page, dict(request.query_params))


async def _refused(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _no_route(request: Request, error: Exception) -> Response:
    text = f"jengine has no route {request.method} {request.url.path!r:.200}"
    return error_response(Refusal(text, 404))
