"""The event that ends a stream whose replica no longer can, in the stream's dialect."""

from pydantic_core import from_json

from firstword.serving.server.bodies import Json
from firstword.serving.server.delivery import event, named_event
from firstword.serving.server.refusals import Refusal


def error_event(path: str, refusal: Refusal, first: bytes, latest: bytes) -> bytes:
    """`first` and `latest` are the events that were sent first and last, if any were."""
    if path == "/v1/messages":
        return named_event("error", error=refusal.for_anthropic()["error"])
    if path != "/v1/responses":
        return event(refusal.for_openai())
    failure = refusal.for_failed_response()
    if not first:
        return named_event("error", sequence_number=0, param=None, **failure["error"])
    return named_event(
        "response.failed",
        sequence_number=_events(latest)[-1]["sequence_number"] + 1,
        response=_events(first)[0]["response"] | failure,
    )


def _events(sent: bytes) -> list[Json]:
    lines = sent.split(b"\n")
    return [from_json(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
