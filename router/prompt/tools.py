"""A request's tools, as vLLM writes them out again for a template."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from warmroute.router.prompt.prompt import Fields, PromptError
from warmroute.router.prompt.request import decode
from warmroute.router.prompt.sandbox import Printable


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Any = None
    defer_loading: Any = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"
    defer_loading: Any = None

    def for_template(self) -> dict[str, Any]:
        function = msgspec.structs.asdict(self.function)
        tool = {"type": self.type, "function": function}
        if self.defer_loading is not None:
            tool["defer_loading"] = self.defer_loading
            if function["defer_loading"] is None:
                function["defer_loading"] = self.defer_loading
        for key in ("strict", "defer_loading"):
            if function[key] is None:
                del function[key]
        return Printable(tool, len(msgspec.json.encode(tool)))


_TOOLS = msgspec.json.Decoder(list[_Tool] | None)


def parse_tools(fields: Fields) -> list[dict[str, Any]] | None:
    tools = decode(_TOOLS, fields.get("tools", b"null"), "tools")
    try:
        return [tool.for_template() for tool in tools] if tools else None
    except RecursionError:
        raise PromptError("`tools` is nested too deeply") from None
