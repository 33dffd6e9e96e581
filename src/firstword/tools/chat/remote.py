"""Chat with a model behind any OpenAI-compatible URL."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from firstword.errors import FirstwordError, InvalidRequest
from firstword.tools.bench.endpoint import parse_url
from firstword.tools.bench.sse import EventParser
from firstword.tools.chat.session import Counts, Messages

_SILENCE_S = 600


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        address = parse_url(url).with_user(None).with_query(None)
        self._base = str(address).rstrip("/").removesuffix("/v1") + "/v1"
        self._api_key = api_key
        with self._open("models") as response:
            self.model = str(json.load(response)["data"][0]["id"])

    def answer(self, messages: Messages) -> Generator[str | Counts, None, None]:
        body = {"model": self.model, "messages": messages, "stream": True}
        parser = EventParser()
        with self._open(
            "chat/completions", body | {"stream_options": {"include_usage": True}}
        ) as response:
            while received := response.read1():
                for _, data in parser.feed(received):
                    if data == b"[DONE]":
                        return
                    yield from _pieces(data)

    @contextmanager
    def _open(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        url, content = f"{self._base}/{route}", json.dumps(body).encode() if body else None
        request = Request(url, content, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
        try:
            with urlopen(request, timeout=_SILENCE_S) as response:
                yield response
        except HTTPError as error:
            fault = InvalidRequest if body else FirstwordError
            raise fault(f"{url} answered {error.code}: {_reason(error)}") from None
        except (OSError, HTTPException) as error:
            raise FirstwordError(
                f"Cannot reach {url}: {getattr(error, 'reason', error)}."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise FirstwordError(f"{url} does not answer as an OpenAI-compatible server.") from None


def _pieces(data: bytes) -> Iterator[str | Counts]:
    chunk = json.loads(data)
    if "error" in chunk:
        raise InvalidRequest(f"The reply broke off: {chunk['error']['message']}")
    for choice in chunk["choices"]:
        if text := choice["delta"].get("reasoning_content") or choice["delta"].get("content"):
            yield text
    if usage := chunk.get("usage"):
        cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        yield Counts(usage["prompt_tokens"], cached_tokens, usage["completion_tokens"])


def _reason(error: HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{error.reason}."
