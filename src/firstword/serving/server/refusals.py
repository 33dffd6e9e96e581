"""Errors, in the shape of the dialect that was spoken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from firstword.errors import EngineStopped, InvalidRequest, Overloaded
from firstword.serving.server.bodies import Json
from firstword.serving.server.delivery import json_response

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: Exception) -> Self:
        match error:
            case InvalidRequest():
                return cls(400, str(error), error.param, error.code)
            case ClientDisconnect():
                return cls(400, "The body ended early.")
            case HTTPException():
                code = "invalid_api_key" if error.status_code == 401 else None
                return cls(error.status_code, error.detail, None, code, error.headers or {})
            case Overloaded():
                wait_s = max(1, math.ceil(error.retry_after_s))
                return cls(429, str(error), None, "overloaded", {"retry-after": str(wait_s)})
            case EngineStopped():
                return cls(503, str(error))
        return cls(500, "The server has a bug. Its log has the details.")

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error = {"type": kind, "message": self.message, "code": self.code}
        return {"type": "error", "error": error}

    def for_failed_response(self) -> Json:
        """The fields that mark a response of the Responses dialect as failed."""
        code = "invalid_prompt" if self.status == 400 else "server_error"
        return {"status": "failed", "error": {"code": code, "message": self.message}}


async def refuse(request: Request, error: Exception) -> Response:
    refusal = Refusal.of(error)
    anthropic = "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]
    body = refusal.for_anthropic() if anthropic else refusal.for_openai()
    return json_response(body, refusal.status, refusal.headers)
