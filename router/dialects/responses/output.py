"""The items that a response outputs, and the events that stream each."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.json import Decoder

from warmroute.router.dialects.engine_reply import UNREADABLE
from warmroute.router.dialects.responses.tools import FREE_TEXT, Declared

Object = dict[str, Any]
# An event's type without `response.`, and its fields.
Event = tuple[str, Object]

_FREE_TEXT = Decoder(dict[str, str])


class Output:
    """An item that is being written."""

    prefix: str
    # The type of the events that carry its pieces, if it is streamed in pieces.
    stream: str | None

    def __init__(self, token: str, index: int) -> None:
        self.id = f"{self.prefix}_{token}_{index}"
        self.index = index
        self.pieces: list[str] = []
        self.status = "in_progress"

    def item(self) -> Object:
        raise NotImplementedError

    def place(self) -> Object:
        """The fields of each event within the item."""
        return {"item_id": self.id, "output_index": self.index}

    def delta(self) -> Object:
        """The fields that every piece's event has."""
        return self.place()

    def opening(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self.index, "item": self.item()}

    def closing(self) -> Iterator[Event]:
        item = self.item()
        yield from self._results(item)
        yield "output_item.done", {"output_index": self.index, "item": item}

    def _results(self, item: Object) -> Iterator[Event]:
        raise NotImplementedError


class _Prose(Output):
    def place(self) -> Object:
        return super().place() | {"content_index": 0}

    def opening(self) -> Iterator[Event]:
        yield from super().opening()
        yield "content_part.added", self.place() | {"part": self._part()}

    def _results(self, item: Object) -> Iterator[Event]:
        (part,) = item["content"]
        yield f"{self.stream}.done", self.delta() | {"text": part["text"]}
        yield "content_part.done", self.place() | {"part": part}

    def _part(self) -> Object:
        return {"type": self.stream, "text": "".join(self.pieces)}

    def _fields(self) -> Object:
        content = [self._part()] if self.pieces else []
        return {"id": self.id, "status": self.status, "content": content}


class Reasoning(_Prose):
    prefix, stream = "rs", "reasoning_text"

    def item(self) -> Object:
        return {"type": "reasoning", "summary": [], **self._fields()}


class Message(_Prose):
    prefix, stream = "msg", "output_text"

    def item(self) -> Object:
        return {"type": "message", "role": "assistant", **self._fields()}

    def delta(self) -> Object:
        return self.place() | {"logprobs": []}

    def _part(self) -> Object:
        return super()._part() | {"annotations": [], "logprobs": []}


class FunctionCall(Output):
    prefix = "fc"
    stream: str | None = "function_call_arguments"

    def __init__(self, token: str, index: int, call_id: str | None, tool: Declared) -> None:
        super().__init__(token, index)
        self._call_id = call_id or f"call_{token}_{index}"
        self._tool = tool

    def item(self) -> Object:
        return {"type": "function_call", "arguments": "".join(self.pieces), **self._fields()}

    def _results(self, item: Object) -> Iterator[Event]:
        result = {"name": self._tool.name, "arguments": item["arguments"]}
        yield f"{self.stream}.done", self.place() | result

    def _fields(self) -> Object:
        fields = {"id": self.id, "status": self.status, "call_id": self._call_id}
        fields["name"] = self._tool.name
        return fields | {"namespace": self._tool.namespace} if self._tool.namespace else fields


class CustomCall(FunctionCall):
    # The engine writes its text inside JSON, which can be unwrapped only when it is whole.
    prefix, stream = "ctc", None

    def item(self) -> Object:
        text = "".join(self.pieces)
        with suppress(*UNREADABLE, KeyError):
            text = _FREE_TEXT.decode(text)[FREE_TEXT]
        return {"type": "custom_tool_call", "input": text, **self._fields()}

    def _results(self, item: Object) -> Iterator[Event]:
        yield "custom_tool_call_input.delta", self.place() | {"delta": item["input"]}
        yield "custom_tool_call_input.done", self.place() | {"input": item["input"]}
