"""Gemini's contents, as a chat's messages."""

import binascii
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.gemini.wire import Object, as_list
from warmroute.router.errors import ApiError

_STANDARD_BASE64 = str.maketrans("-_", "+/")


class _Call(Struct, gc=False):
    name: str
    args: Object | None = None
    id: str | None = None


class _Result(Struct, gc=False):
    name: str
    response: Object | None = None
    id: str | None = None
    parts: "list[_Part] | None" = None


# These two have both spellings as fields, since a prompt has too many parts to respell each.
class _Media(Struct, gc=False):
    mimeType: str = ""
    mime_type: str = ""
    data: str | None = None
    fileUri: str = ""
    file_uri: str = ""


class _Part(Struct, gc=False):
    text: str | None = None
    thought: bool | None = None
    thoughtSignature: str | None = None
    thought_signature: str | None = None
    functionCall: _Call | None = None
    function_call: _Call | None = None
    functionResponse: _Result | None = None
    function_response: _Result | None = None
    inlineData: _Media | None = None
    inline_data: _Media | None = None
    fileData: _Media | None = None
    file_data: _Media | None = None


class _Content(Struct, gc=False):
    parts: list[_Part] | _Part | None = None
    role: str | None = None


_CONTENTS: Decoder[list[_Content] | _Content | None] = Decoder(list[_Content] | _Content | None)


def _read(raw: Raw | None, name: str) -> list[_Content]:
    return as_list(decode(_CONTENTS, raw, name)) if raw else []


def as_messages(system: Raw | None, contents: Sequence[Raw | None]) -> list[Object]:
    """Neighbouring contents of one role become one message: the SDK's chat keeps a content for
    each chunk of a stream, and many templates insist that roles alternate."""
    chat = _Chat()
    for content in _read(system, "systemInstruction"):
        chat.hear("system", as_list(content.parts))
    for raw in contents:
        for content in _read(raw, "contents"):
            role = (content.role or "user").lower()
            if role == "model":
                chat.say(as_list(content.parts))
            elif role in ("user", "function", "tool"):
                chat.hear("user", as_list(content.parts))
            else:
                raise ApiError(400, "A content's `role` must be `user` or `model`.")
    return chat.finish()


class _Chat:
    def __init__(self) -> None:
        self._messages: list[Object] = []
        self._calls = 0
        # By function, the ids of the last turn's calls that have no result yet.
        self._awaited: dict[str, deque[str]] = defaultdict(deque)

    def hear(self, role: str, parts: Iterable[_Part]) -> None:
        for part in parts:
            if part.text:
                self._open(role)["content"].append({"type": "text", "text": part.text})
            elif result := part.functionResponse or part.function_response:
                self._messages.append(self._tool_message(result))
            elif part.text is None:
                self._open(role)["content"].append(_media(part))

    def say(self, parts: Iterable[_Part]) -> None:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._awaited.clear()
        message = self._open("assistant")
        for part in parts:
            if part.text is not None:
                message.setdefault("reasoning" if part.thought else "content", []).append(part.text)
            elif call := part.functionCall or part.function_call:
                message.setdefault("tool_calls", []).append(self._tool_call(call))
            elif not (part.thoughtSignature or part.thought_signature):
                raise ApiError(400, "The model's parts may hold only `text` or `functionCall`.")

    def finish(self) -> list[Object]:
        for message in self._messages:
            if message["role"] == "assistant":
                message["content"] = "".join(message["content"])
                if "reasoning" in message:
                    message["reasoning"] = "".join(message["reasoning"])
        return self._messages

    def _open(self, role: str) -> Object:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def _tool_call(self, call: _Call) -> Object:
        # Some templates print the id, so it must be the same on every turn. Mistral's wants 9
        # letters or digits.
        self._calls += 1
        call_id = call.id or f"c{self._calls:08}"
        self._awaited[call.name].append(call_id)
        function = {"name": call.name, "arguments": _json(call.args or {})}
        return {"id": call_id, "type": "function", "function": function}

    def _tool_message(self, result: _Result) -> Object:
        awaited = self._awaited[result.name]
        if not awaited:
            raise ApiError(400, f"The response of `{result.name}` follows no call of it.")
        in_order = awaited.popleft()
        response = result.response or {}
        # Gemini defines `output` as the function's output, and else takes the whole object.
        output = response.get("output", response) if len(response) == 1 else response
        content: Any = output if isinstance(output, str) else _json(output)
        if result.parts:
            content = [{"type": "text", "text": content}, *map(_media, result.parts)]
        return {"role": "tool", "tool_call_id": result.id or in_order, "content": content}


def _json(value: object) -> str:
    try:
        return encode(value).decode()
    except RecursionError:
        raise ApiError(400, "`contents` is nested too deeply.") from None


def _media(part: _Part) -> Object:
    media = part.inlineData or part.inline_data or part.fileData or part.file_data
    if media is None:
        message = "A user's part must hold `text`, `functionResponse`, `inlineData` or `fileData`."
        raise ApiError(400, message)
    mime_type = (media.mimeType or media.mime_type).lower()
    kind = mime_type.partition("/")[0]
    if media.data is None:
        url = media.fileUri or media.file_uri
        if not url.startswith(("http://", "https://")):
            raise ApiError(400, "`fileUri` must be an HTTP address: there is no Files API here.")
    else:
        # The SDK writes the URL-safe alphabet, which engines do not read.
        data = media.data.translate(_STANDARD_BASE64) + "=" * (-len(media.data) % 4)
        if kind == "text" or mime_type == "application/json":
            return {"type": "text", "text": _text(data)}
        url = f"data:{mime_type};base64,{data}"
    if kind not in ("image", "audio", "video"):
        message = (
            f"Media of type `{mime_type}` is not served: only image, audio, video or inline text."
        )
        raise ApiError(400, message)
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _text(data: str) -> str:
    try:
        return binascii.a2b_base64(data).decode("utf-8-sig")
    except ValueError:
        raise ApiError(400, "Text in `inlineData` must be UTF-8, in base64.") from None
