"""Tools and calls, between any dialect and the forms that templates and grammars take."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import Field

from firstword.errors import InvalidRequest
from firstword.serving.server.bodies import Body, Json
from firstword.serving.text.layout import OutputConstraints, Schema
from firstword.serving.text.messages import past_call

Mode = Literal["auto", "none", "required"]
Name = Annotated[str, Field(pattern="^[A-Za-z0-9_.:/ -]+$", max_length=256)]

_BEFORE_INPUT = re.compile(r'[^:]*:\s*"')
# The inside of a JSON string, without an escape that is cut, or the first half of a surrogate pair.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*'
)


class Function(Body):
    name: Name
    description: str = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def for_template(self) -> Json:
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": described | {"parameters": self.parameters}}


class InputGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


def custom_function(name: str, description: str, grammar: InputGrammar | None = None) -> Function:
    """A custom tool takes free text, which a model writes as a function's one argument.

    The model is shown the grammar. A regex is enforced too, as far as a schema's pattern is.
    """
    text: Json = {"type": "string"}
    if grammar and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar:
        text["description"] = f"Follows this Lark grammar:\n{grammar.definition}"
    only_input = {"required": ["input"], "additionalProperties": False}
    parameters = {"type": "object", "properties": {"input": text}} | only_input
    return Function(name=name, description=description, parameters=parameters)


def past_custom_call(identifier: str, name: str, text: str) -> Json:
    return past_call(identifier, name, {"input": text})


class CustomInput:
    """Takes a custom tool's text out of the arguments of one call, as they come."""

    def __init__(self) -> None:
        self._pending, self._begun = "", False

    def add(self, arguments: str) -> str:
        self._pending += arguments
        if not self._begun and (before := _BEFORE_INPUT.match(self._pending)):
            self._pending, self._begun = self._pending[before.end() :], True
        if not self._begun or not (whole := _WHOLE_CHARACTERS.match(self._pending)):
            return ""
        self._pending = self._pending[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text.encode(errors="replace").decode()  # Half a pair cannot be sent.


def output_constraints(
    functions: Sequence[Function],
    mode: Mode,
    *,
    only: Collection[str] | None = None,
    parallel: bool = True,
    answer: Schema | None = None,
) -> OutputConstraints:
    """`only` names those of the functions that may be called."""
    schemas = {
        function.name: Schema(function.parameters, function.strict) for function in functions
    }
    if len(schemas) < len(functions):
        ((name, _),) = Counter(function.name for function in functions).most_common(1)
        raise InvalidRequest(f"Two tools have the name {name}.", param="tools")
    if unknown := [name for name in only or () if name not in schemas]:
        raise InvalidRequest(
            f"tool_choice names {unknown[0]}, which is not among the tools.", param="tool_choice"
        )
    if mode == "none" or only is not None:
        schemas = {name: schemas[name] for name in only or () if mode != "none"}
    if mode == "required" and not schemas:
        raise InvalidRequest("tool_choice asks for a call, and there is no tool.", param="tools")
    return OutputConstraints(
        answer=answer,
        functions=schemas if functions else None,
        must_call=mode == "required",
        one_call=not parallel,
    )


def thinking_variables(effort: str | None) -> Json:
    """The names under which templates look for it."""
    if effort is None:
        return {}
    return {"enable_thinking": effort != "none", "reasoning_effort": effort}
