"""Tools and calls, between any dialect and the forms that templates and grammars take."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import Field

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
