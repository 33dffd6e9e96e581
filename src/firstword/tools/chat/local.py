"""A partner in this process."""

from collections.abc import Generator
from contextlib import closing

from firstword.api import start_stream
from firstword.serving.engine.runtime import Runtime
from firstword.tools.chat.session import Counts, Messages


def answer(runtime: Runtime, messages: Messages) -> Generator[str | Counts, None, None]:
    with closing(start_stream(runtime, messages, {})) as stream:
        yield from stream
        reply = stream.result()
    yield Counts(reply.prompt_tokens, reply.cached_tokens, reply.output_tokens)
