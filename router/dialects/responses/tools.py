"""The tools of a Responses request, as a chat's functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Raw, Struct

from warmroute.router.errors import ApiError

# A custom tool takes free text, so the engine is shown a function with this one parameter.
FREE_TEXT = "input"
_FREE_TEXT_SCHEMA = {
    "type": "object",
    "properties": {FREE_TEXT: {"type": "string"}},
    "required": [FREE_TEXT],
}
_NULL = Raw(b"null")
# A namespace's name is repeated in that of each of its tools.
MAX_NAMESPACE_CHARS = 256


class _Format(Struct, gc=False):
    syntax: str | None = None
    definition: str | None = None


class Tool(Struct, gc=False):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Raw = _NULL
    strict: bool | None = None
    format: _Format | None = None
    # Of a namespace.
    tools: "list[Tool] | None" = None


class Chosen(Struct, gc=False):
    type: str
    name: str | None = None
    namespace: str | None = None
    # These two are for `allowed_tools`.
    mode: Literal["auto", "required"] = "auto"
    tools: "list[Chosen] | None" = None


ToolChoice = Literal["auto", "none", "required"] | Chosen


@dataclass(frozen=True, slots=True)
class Declared:
    """A tool, as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def engine_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(
    tools: Sequence[Tool], choice: ToolChoice | None
) -> tuple[dict[str, Any], dict[str, Declared]]:
    """A chat's `tools` and `tool_choice`, and the tools by the names that the engine knows."""
    declared, functions = {}, []
    for tool, each in _flattened(tools):
        name = engine_name(each.namespace, each.name)
        declared[name] = each
        functions.append(_function(name, tool))
    chosen: Any = choice
    if isinstance(choice, Chosen) and choice.type == "allowed_tools":
        # An engine can be held to one tool or to all that it is shown, and nothing in between.
        allowed = {_chosen_name(each, declared) for each in choice.tools or ()}
        functions, chosen = [each for each in functions if each["name"] in allowed], choice.mode
    elif isinstance(choice, Chosen):
        chosen = {"type": "function", "function": {"name": _chosen_name(choice, declared)}}
    if not functions:
        if chosen == "required":
            raise ApiError(
                400, "`tool_choice` requires a tool, but none is given.", field="tool_choice"
            )
        return {}, declared
    wrapped = [{"type": "function", "function": function} for function in functions]
    return {"tools": wrapped, "tool_choice": chosen}, declared


def _flattened(tools: Sequence[Tool]) -> Iterator[tuple[Tool, Declared]]:
    for outer in tools:
        grouped = outer.type == "namespace"
        if grouped and len(outer.name or "") > MAX_NAMESPACE_CHARS:
            message = f"A namespace's `name` may have at most {MAX_NAMESPACE_CHARS} characters."
            raise ApiError(400, message, field="tools")
        for tool in (outer.tools or ()) if grouped else (outer,):
            if tool.type not in ("function", "custom"):
                message = f"The tool `{tool.type}` is not served: only `function` and `custom` are."
                raise ApiError(400, message, code="unsupported_value", field="tools")
            if not tool.name:
                raise ApiError(400, f"A `{tool.type}` tool needs a `name`.", field="tools")
            yield tool, Declared(tool.name, outer.name if grouped else None, tool.type == "custom")


def _function(name: str, tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = {"name": name, "description": tool.description}
    function["parameters"] = _FREE_TEXT_SCHEMA if tool.type == "custom" else tool.parameters
    if tool.format and tool.format.definition:
        grammar = f"`{FREE_TEXT}` must follow this {tool.format.syntax} grammar:"
        lines = tool.description, grammar, tool.format.definition
        function["description"] = "\n".join(filter(None, lines))
    # Templates print it, so a false one would keep the prefix from matching other dialects'.
    return function | {"strict": True} if tool.strict else function


def _chosen_name(choice: Chosen, declared: dict[str, Declared]) -> str:
    name = engine_name(choice.namespace, choice.name or choice.type)
    if name not in declared:
        message = f"`tool_choice` names `{name}`, which is not in `tools`."
        raise ApiError(400, message, field="tool_choice")
    return name
