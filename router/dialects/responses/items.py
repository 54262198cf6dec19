"""The items of a Responses conversation, as a chat's messages."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.responses.tools import FREE_TEXT, engine_name
from warmroute.router.errors import ApiError

Object = dict[str, Any]

_ROLES = frozenset({"user", "system", "developer"})


class Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    prompt_cache_breakpoint: Object | None = None


class Item(Struct, gc=False):
    """Every kind in one struct, since a message may leave out its `type`."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    # The rest mean other things in the kinds that are not served, whose error should say so.
    arguments: Any = None
    input: Any = None
    output: str | list[Part] | Object | None = None
    summary: list[Part] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or not (self.type or self.role or self.id is None)


Input = str | list[Item] | None
_INPUT: Decoder[Input] = Decoder(Input)


def read_items(given: bytes | Raw) -> list[Item]:
    return as_items(decode(_INPUT, given, "input"))


def as_items(given: Input) -> list[Item]:
    return [Item(role="user", content=given)] if isinstance(given, str) else given or []


def as_messages(instructions: str | None, items: Iterable[Item]) -> list[Object]:
    """The model's neighbouring items become one message, as the engine wrote them."""
    messages: list[Object] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        match item.type or "message":
            case "message" if item.role in _ROLES and item.content is not None:
                messages.append({"role": item.role, "content": _content(item.content)})
            case "message" if item.role == "assistant" and item.content is not None:
                _say(_assistant(messages), _content(item.content))
            case "message":
                roles = "`user`, `assistant`, `system` or `developer`"
                raise _invalid(f"A message needs `content`, and a `role` of {roles}.")
            case "function_call" | "custom_tool_call":
                _assistant(messages).setdefault("tool_calls", []).append(_call(item))
            case "function_call_output" | "custom_tool_call_output":
                if not (item.call_id and isinstance(item.output, str | list)):
                    raise _invalid(f"A `{item.type}` needs a `call_id` and an `output`.")
                content = _content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            case "reasoning":
                if text := _reasoning(item):
                    _assistant(messages).setdefault("reasoning", []).append(text)
            case _:
                raise _invalid(f"Items of type `{item.type}` are not served.")
    for message in messages:
        if "reasoning" in message:
            message["reasoning"] = "".join(message["reasoning"])
    return messages


def _assistant(messages: list[Object]) -> Object:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _say(message: Object, content: str | list[Object]) -> None:
    if not message["content"]:
        message["content"] = content
        return
    if isinstance(message["content"], str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    message["content"] += (
        [{"type": "text", "text": content}] if isinstance(content, str) else content
    )


def _call(item: Item) -> Object:
    custom = item.type == "custom_tool_call"
    said = item.input if custom else item.arguments
    if not (item.call_id and item.name and isinstance(said, str)):
        needed = "`input`" if custom else "`arguments`"
        raise _invalid(f"A `{item.type}` needs a `call_id`, a `name` and a string of {needed}.")
    arguments = encode({FREE_TEXT: said}).decode() if custom else said
    function = {"name": engine_name(item.namespace, item.name), "arguments": arguments}
    return {"id": item.call_id, "type": "function", "function": function}


def _reasoning(item: Item) -> str:
    parts = item.content or item.summary or ""
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)


def _content(content: str | list[Part]) -> str | list[Object]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Part) -> Object:
    result: Object
    match part.type:
        case "input_text" | "output_text" | "text" if part.text is not None:
            result = {"type": "text", "text": part.text}
        case "refusal" if part.refusal is not None:
            result = {"type": "text", "text": part.refusal}
        case "input_image" if part.image_url:
            detail = part.detail if part.detail in ("low", "high") else "auto"
            result = {"type": "image_url", "image_url": {"url": part.image_url, "detail": detail}}
        case _:
            raise _invalid(
                f"This `{part.type}` part is not served. A part must have `text`, or be an "
                "`input_image` with an `image_url`: there is no Files API here."
            )
    if part.prompt_cache_breakpoint is not None:
        result["prompt_cache_breakpoint"] = part.prompt_cache_breakpoint
    return result


def _invalid(message: str) -> ApiError:
    return ApiError(400, message, field="input")
