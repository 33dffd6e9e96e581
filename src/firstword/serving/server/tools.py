"""Tools and calls, between any dialect and the forms that templates and grammars take."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from firstword.errors import InvalidRequest
from firstword.serving.server.bodies import Body, Json
from firstword.serving.text.layout import OutputConstraints, Schema

Mode = Literal["auto", "none", "required"]
Name = Annotated[str, Field(pattern="^[A-Za-z0-9_.:/ -]+$", max_length=256)]


class Function(Body):
    name: Name
    description: str = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def for_template(self) -> Json:
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": described | {"parameters": self.parameters}}


def demands(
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


def past_call(identifier: str, name: str, arguments: str | Json) -> Json:
    """Templates take arguments as an object. Those that are not JSON stay as they were written."""
    parsed: Any = arguments or {}
    if isinstance(parsed, str):
        try:
            parsed = from_json(parsed)
        except ValueError:
            parsed = arguments
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": parsed}}


def assistant_message(text: str, thought: str = "", calls: Sequence[Json] = ()) -> Json:
    """Templates ask whether a key is there, so an empty one is left out."""
    extras = {"reasoning_content": thought, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {k: v for k, v in extras.items() if v}


def thinking_variables(effort: str | None) -> Json:
    """The names under which templates look for it."""
    if effort is None:
        return {}
    return {"enable_thinking": effort != "none", "reasoning_effort": effort}
