"""A prompt as the router knows it: keyed digests of its beginnings, and none of its text.

It works on bytes. Tokenizing would take longer than the whole hop, and the replica does it anyway.
"""

import hashlib
import secrets
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic_core import to_json

from firstword.errors import InvalidRequest
from firstword.serving.engine.job import Prompt
from firstword.serving.server.bodies import parse_body
from firstword.serving.server.options import GenerationOptions
from firstword.serving.server.routes import ROUTES
from firstword.serving.text.chat import Conversation

_TOKEN_BYTES = 4  # True of token ids, and near enough of text.
_PIECE_BYTES = 32
_MOST_PIECES = 2**15  # Prompts that agree for a megabyte belong together whatever follows.

_KINDS = {r.path: r.body for r in ROUTES if r.body and issubclass(r.body, GenerationOptions)}


@dataclass(slots=True)
class PrefixHashes:
    """A replica that has seen the digest at some index has the tokens up to that index's end."""

    digests: list[bytes] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    tokens: int = 0
    pinned_tokens: int = 0  # Every replica has these.
    cache_key: bytes | None = None


class PrefixHasher:
    def __init__(self, pinned: Iterable[Conversation] = ()) -> None:
        self._key = secrets.token_bytes(32)  # Never stored: with it, a guess could be tested.
        self._pinned = {digest for prompt in pinned for digest in self._cut(prompt).digests}
        for kind in _KINDS.values():
            kind.model_rebuild()

    def of_request(self, path: str, content: bytes, tenant: str) -> PrefixHashes:
        """Empty for one that generates nothing, or that its replica will refuse."""
        with suppress(InvalidRequest, OverflowError):
            if kind := _KINDS.get(path):
                body = parse_body(content, kind)
                first, *others = body.prompts()
                hashes = self.of_prompt(first, tenant + body.cache_salt, body.prompt_cache_key)
                hashes.tokens += sum(len(_bytes_of(other)) for other in others) // _TOKEN_BYTES
                return hashes
        return PrefixHashes()

    def of_prompt(
        self, prompt: Prompt, partition: str, cache_key: str | None = None
    ) -> PrefixHashes:
        hashes, within = self._cut(prompt), self._digest(partition)
        for digest, end in zip(hashes.digests, hashes.ends, strict=True):
            if digest not in self._pinned:
                break
            hashes.pinned_tokens = end
        hashes.digests = [within + digest for digest in hashes.digests]
        hashes.cache_key = within + self._digest(cache_key) if cache_key else None
        return hashes

    def _cut(self, prompt: Prompt) -> PrefixHashes:
        hashes, state, size_bytes = (
            PrefixHashes(),
            hashlib.blake2b(key=self._key, digest_size=8),
            0,
        )
        for part, is_reply in _parts(prompt):
            if is_reply and hashes.ends:  # The replica that has the prompt also has the reply.
                state.update(part)
                hashes.ends[-1] = (size_bytes + len(part)) // _TOKEN_BYTES
            else:
                room_bytes = (_MOST_PIECES - len(hashes.ends)) * _PIECE_BYTES
                for start in range(0, min(len(part), room_bytes), _PIECE_BYTES):
                    state.update(piece := part[start : start + _PIECE_BYTES])
                    hashes.digests.append(state.digest())
                    hashes.ends.append((size_bytes + start + len(piece)) // _TOKEN_BYTES)
            size_bytes += len(part)
        hashes.tokens = size_bytes // _TOKEN_BYTES
        return hashes

    def _digest(self, text: str) -> bytes:
        return hashlib.blake2b(text.encode(), key=self._key, digest_size=8).digest()


def _parts(prompt: Prompt) -> Iterator[tuple[bytes, bool]]:
    """Each with whether the model wrote it. Templates put tools after the system prompt."""
    if not isinstance(prompt, Conversation):
        yield _bytes_of(prompt), False
        return
    tools = prompt.tools
    for message in prompt.without_billing_line().messages:
        role = message["role"]
        if tools and role != "system":
            yield to_json(tools), False
            tools = ()
        calls = to_json(message["tool_calls"]) if "tool_calls" in message else b""
        yield f"<|{role}|>{message['content']}".encode() + calls, role == "assistant"


def _bytes_of(prompt: Prompt) -> bytes:
    assert not isinstance(prompt, Conversation)
    return prompt.encode() if isinstance(prompt, str) else array("I", prompt).tobytes()
