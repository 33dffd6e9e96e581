"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Annotated

from pydantic import Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from firstword.errors import InvalidRequest
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai.messages import Chat, Message
from firstword.serving.server.service import Service
from firstword.serving.text.detokenizer import Detokenizer

_TOKENS_AT_ONCE = 2**15


class TokenizeRequest(Chat):
    """Either a prompt or messages."""

    prompt: str | None = None
    messages: Annotated[Items[Message], Field(max_length=limits.MESSAGES)] = Field([])
    add_special_tokens: bool = Field(True, description="Whether a prompt gets the model's BOS.")
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: Items[int]


async def tokenizer_info(service: Service, _: Request) -> Response:
    """Give the named tokens and the chat template."""
    # lm-eval uses a server's tokenizer only if this route answers.
    checkpoint = service.processor.checkpoint
    names = ("bos_token", "eos_token", "pad_token")
    tokens = {name: checkpoint.named_tokens.get(name) or None for name in names}
    return json_response(tokens | {"chat_template": checkpoint.chat_template})


async def tokenize(service: Service, request: Request) -> Response:
    """Turn a text or a conversation into tokens."""
    processor, vocabulary = service.processor, service.processor.vocabulary

    def answer(body: TokenizeRequest) -> Response:
        if (body.prompt is None) == (not body.messages):
            raise InvalidRequest("Give either prompt or messages.", param="prompt")
        text = processor.render(body.conversation()) if body.prompt is None else body.prompt
        add_start = body.prompt is not None and body.add_special_tokens
        tokens = array(
            "i", chain.from_iterable(vocabulary.encode_in_pieces(text, add_start=add_start))
        )
        name = vocabulary.name_of if body.return_token_strs else None
        pieces = _tokenized(tokens, processor.context_tokens, name)
        if len(tokens) > _TOKENS_AT_ONCE:
            return StreamingResponse(pieces, media_type="application/json")
        return Response(b"".join(pieces), media_type="application/json")

    return await service.read(request, TokenizeRequest, answer)


async def detokenize(service: Service, request: Request) -> Response:
    """Turn tokens into text."""
    vocabulary = service.processor.vocabulary

    def answer(body: DetokenizeRequest) -> Response:
        service.processor.check_tokens(body.tokens, "tokens")
        detokenizer = Detokenizer(vocabulary, starts_text=True, shown=vocabulary.controls)
        text = "".join(map(detokenizer.add, body.tokens)) + detokenizer.finish()
        return json_response({"prompt": text})

    return await service.read(request, DetokenizeRequest, answer)


def _tokenized(
    tokens: Sequence[int], context_tokens: int, name: Callable[[int], str] | None
) -> Iterator[bytes]:
    """The reply in pieces, since it may be many times the size of its request."""

    def listed(item: Callable[[int], object]) -> Iterator[bytes]:
        yield b"["
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            items = list(map(item, tokens[start : start + _TOKENS_AT_ONCE]))
            yield (b"," if start else b"") + to_json(items)[1:-1]
        yield b"]"

    yield b'{"count":%d,"max_model_len":%d,"tokens":' % (len(tokens), context_tokens)
    yield from listed(int)
    yield b',"token_strs":'
    yield from listed(name) if name else [b"null"]
    yield b"}"
