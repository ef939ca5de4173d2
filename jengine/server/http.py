"""What every HTTP request passes through: the key, the log, and the form of an error."""

import logging
import secrets
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jengine.errors import JengineError
from jengine.server.refusal import Refusal, describe

logger = logging.getLogger(__name__)
HEALTH = "/api/v1/healthz"
MAX_BODY_BYTES = 2**25


def error_fields(error: BaseException) -> dict[str, Any]:
    """Tinker's clients read `detail`, and OpenAI's read `error`."""
    text = describe(error).encode(errors="backslashreplace").decode()
    return {"detail": text, "error": {"message": text}}


def error_response(error: BaseException) -> JSONResponse:
    status = error.status if isinstance(error, Refusal) else 400 if isinstance(error, JengineError) else 500
    return JSONResponse(error_fields(error), status)


class Gate:
    """Refuses a request without the key before its body is read, and logs a line for each."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES), key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.monotonic(), "closed"

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app: ASGIApp = self._app
        headers = Headers(scope=scope)
        if not self._admits(scope["path"], headers):
            app = error_response(Refusal("expected the server's key, as X-API-Key or as a bearer token", 401))
        elif int(headers.get("content-length", 0)) > MAX_BODY_BYTES:  # Starlette's refusal would not name the limit.
            app = error_response(Refusal(f"expected a body of at most {MAX_BODY_BYTES >> 20} MiB", 413))
        try:
            await app(scope, receive, noting_status)
        finally:
            path = scope["raw_path"][:300].decode("ascii", "backslashreplace")  # Still quoted, so it is one line.
            logger.info("%s %s %s %.0f ms", scope["method"], path, status, 1000 * (time.monotonic() - start))

    def _admits(self, path: str, headers: Headers) -> bool:
        given = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
        if not given and path == HEALTH:  # An orchestrator's probe has no key, and learns nothing.
            return True
        return secrets.compare_digest(given.encode(), self._key)
