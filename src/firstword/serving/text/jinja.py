"""Runs a chat template as `transformers` does, in a sandbox and with a limit on what it writes."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from io import StringIO
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from firstword.errors import FirstwordError, InvalidRequest
from firstword.serving.text import cancellation
from firstword.serving.text.markers import ESCAPE

# A template can multiply its input: by indenting deep JSON, or by listing tools in every turn.
MOST_PROMPT_CHARACTERS = 2**24


class JinjaTemplate:
    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
        try:
            self._template = sandbox.from_string(source, {**constants, **helpers})
        except TemplateError as error:
            raise FirstwordError(f"The model's chat template is broken: {error}.") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Past the limit it raises InvalidRequest. A template itself can fail in any way."""
        text = _within_limit(self._template.generate(variables))
        return text.replace(ascii(ESCAPE)[1:-1], ESCAPE)  # As JSON and `repr` may spell it.


def _within_limit(texts: Iterable[str]) -> str:
    written, length = StringIO(newline=""), 0
    for text in texts:
        cancellation.check()
        if (length := length + len(text)) > MOST_PROMPT_CHARACTERS:
            raise InvalidRequest(
                f"The prompt is too long: it is past the limit of {MOST_PROMPT_CHARACTERS:,} "
                "characters. Shorten it.",
                code="context_length_exceeded",
            )
        written.write(text)
    return written.getvalue()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    indents = encoder.indent is not None
    return _within_limit(encoder.iterencode(value)) if indents else encoder.encode(value)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
