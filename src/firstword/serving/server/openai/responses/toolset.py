"""The tools of a request in the Responses dialect, as the flat list of functions a model sees."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from firstword.errors import InvalidRequest
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items
from firstword.serving.server.openai.messages import FreeInput
from firstword.serving.server.tools import (
    Function,
    InputGrammar,
    Mode,
    Name,
    custom_function,
    output_constraints,
)
from firstword.serving.text.layout import OutputConstraints, Schema


class FunctionTool(Function):
    type: Literal["function"]


class GrammarFormat(InputGrammar):
    type: Literal["grammar"]


class FreeformTool(Body):
    type: Literal["custom"]
    name: Name
    description: str = ""
    format: Annotated[FreeInput | GrammarFormat, Field(discriminator="type")] | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[
        Items[Annotated[FunctionTool | FreeformTool, Field(discriminator="type")]],
        Field(max_length=limits.TOOLS),
    ]


class BuiltInTool(Body):
    """One that OpenAI runs or defines. It is left out, and named in the reply's ignored_tools."""

    type: Name


def _tool_kind(tool: Any) -> str | None:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in ("function", "custom", "namespace", None) else "built-in"


OfferedTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[FreeformTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(_tool_kind),
]
OfferedTools = Annotated[Items[OfferedTool], Field(max_length=limits.TOOLS)]


class ToolSelector(Body):
    type: Name
    name: str = ""
    namespace: str = ""


class ToolSelectors(Body):
    type: Literal["allowed_tools"]
    mode: Mode = "auto"
    tools: Annotated[Items[ToolSelector], Field(max_length=limits.TOOLS)]


def _choice_kind(choice: Any) -> str:
    if isinstance(choice, str):
        return "word"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "several" if kind == "allowed_tools" else "one"


ToolChoice = Annotated[
    Annotated[Mode, Tag("word")]
    | Annotated[ToolSelector, Tag("one")]
    | Annotated[ToolSelectors, Tag("several")],
    Discriminator(_choice_kind),
]


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as its client names it, and as the model sees it."""

    name: str
    namespace: str
    custom: bool
    function: Function


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolset:
    def __init__(self, offers: Iterable[Sequence[OfferedTool]]) -> None:
        """A tool of a later offer replaces its namesake in an earlier one."""
        self.callees: dict[str, Callee] = {}  # By the name that the model writes.
        ignored: list[str] = []
        for offer in offers:
            ignored += (tool.type for tool in offer if isinstance(tool, BuiltInTool))
            self._add(_callees(offer))
        self.ignored = list(dict.fromkeys(ignored))
        self.functions = [callee.function for callee in self.callees.values()]

    def constraints(
        self, choice: ToolChoice, *, parallel: bool, answer: Schema | None
    ) -> OutputConstraints:
        mode: Mode
        only: list[str] | None
        match choice:
            case ToolSelector():
                mode, only, parallel = "required", self._select(choice), False
            case ToolSelectors():
                mode = choice.mode
                only = [name for selector in choice.tools for name in self._select(selector)]
            case _:
                mode, only = choice, None
        if mode == "required" and not only and (only is not None or not self.functions):
            raise InvalidRequest(
                "tool_choice asks for a call, and there is no tool that can be called. "
                "Built-in tools are not supported: offer a function or a custom tool.",
                param="tool_choice",
            )
        return output_constraints(self.functions, mode, only=only, parallel=parallel, answer=answer)

    def _add(self, offer: Iterable[Callee]) -> None:
        seen = set()
        for callee in offer:
            if (name := callee.function.name) in seen:
                raise InvalidRequest(f"Two tools have the name {name}.", param="tools")
            seen.add(name)
            self.callees[name] = callee
            if len(self.callees) > limits.TOOLS:
                raise InvalidRequest(
                    f"tools: past the limit of {limits.TOOLS:,} items.", param="tools"
                )

    def _select(self, selector: ToolSelector) -> list[str]:
        """A name that no tool has is passed on, to be refused."""
        name, callees = qualified(selector.namespace, selector.name), self.callees.items()
        if selector.type == "namespace":
            return [key for key, callee in callees if callee.namespace == name] or [name]
        if selector.type not in ("function", "custom"):
            return []
        if not selector.name:
            raise InvalidRequest("tool_choice.name: is required.", param="tool_choice.name")
        if name in self.callees:
            return [name]
        return [key for key, callee in callees if callee.name == name] or [name]


def _callees(offer: Iterable[OfferedTool]) -> Iterator[Callee]:
    for tool in offer:
        if isinstance(tool, Namespace):  # Its description is given once, with its first tool.
            for index, member in enumerate(tool.tools):
                yield _callee(member, tool.name, "" if index else tool.description)
        elif not isinstance(tool, BuiltInTool):
            yield _callee(tool)


def _callee(tool: FunctionTool | FreeformTool, namespace: str = "", preface: str = "") -> Callee:
    function: Function
    if isinstance(tool, FreeformTool):
        grammar = tool.format if isinstance(tool.format, GrammarFormat) else None
        function = custom_function(tool.name, tool.description, grammar)
    else:
        function = tool
    if namespace:
        description = "\n\n".join(filter(None, (preface, function.description)))
        name = qualified(namespace, tool.name)
        function = function.model_copy(update={"name": name, "description": description})
    return Callee(tool.name, namespace, isinstance(tool, FreeformTool), function)
