"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from firstword.errors import InvalidRequest
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai.messages import Chat, Message
from firstword.serving.server.service import Service
from firstword.serving.text.detokenizer import Detokenizer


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
        if body.prompt is None:
            tokens = vocabulary.encode(processor.render(body.conversation()))
        else:
            tokens = vocabulary.encode(body.prompt, add_start=body.add_special_tokens)
        names = list(map(vocabulary.name_of, tokens)) if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": processor.context_tokens}
        return json_response(counts | {"tokens": tokens, "token_strs": names})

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
