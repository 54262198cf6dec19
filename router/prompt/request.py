"""The fields of a request that decide its tokens, with the types that vLLM accepts."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from warmroute.router.prompt.prompt import Fields, PromptError

T = TypeVar("T")


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Any = None
    defer_loading: Any = None


class Tool(Struct):
    function: Function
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
        return tool


class Options(Struct):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    # vLLM leaves room for one output token when it truncates to the context, unless this is 0.
    max_tokens: int | None = 1


class ChatOptions(Options):
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionOptions(Options):
    add_special_tokens: bool = True
    suffix: str | None = None
    prompt_embeds: Raw = Raw(b"null")


OptionsT = TypeVar("OptionsT", bound=Options)
_TOKENS = msgspec.json.Decoder(list[Annotated[int, Meta(ge=0, lt=1 << 32)]], strict=False)
_TEXT = msgspec.json.Decoder(str)
ITEMS = msgspec.json.Decoder(list[Raw])
# Lax, because vLLM too takes "true" for true and 5.0 for 5.
_OPTIONS = {
    kind: {
        field.name: msgspec.json.Decoder(field.type, strict=False)
        for field in msgspec.structs.fields(kind)
    }
    for kind in (ChatOptions, CompletionOptions)
}


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes | Raw, name: str) -> T:
    try:
        return decoder.decode(data)
    except RecursionError:
        raise PromptError(f"`{name}` is nested too deeply") from None
    except ValueError as error:
        raise PromptError(f"`{name}` is not valid: {error}") from None


def options(kind: type[OptionsT], fields: Fields) -> OptionsT:
    decoders = _OPTIONS[kind]
    given = {
        name: decode(decoders[name], fields[name], name) for name in fields if name in decoders
    }
    return kind(**given)


def required(fields: Fields, name: str) -> bytes:
    if name not in fields:
        raise PromptError(f"`{name}` is required")
    return bytes(fields[name])


def first_prompt(fields: Fields) -> str | list[int]:
    """A completion's prompt, or the first of its batch."""
    data = required(fields, "prompt")
    if data.startswith(b"[") and data[1:].lstrip().startswith((b'"', b"[")):
        data = bytes(decode(ITEMS, data, "prompt")[0])
    if data.startswith(b"["):
        return decode(_TOKENS, data, "prompt")
    return decode(_TEXT, data, "prompt")
