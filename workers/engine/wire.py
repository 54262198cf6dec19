"""The requests and replies of vLLM's chat and completion routes."""

import time
import uuid
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from warmroute.workers.engine.generation import Generation

_Count = Annotated[int, Meta(ge=1)]
_Text = Annotated[str, Meta(min_length=1)]
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Struct):
    """The fields that the engine acts on. As in vLLM, unknown ones are ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    ignore_eos: bool = False
    stop: _Text | list[_Text] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: int | None = None
    n: _Count | None = None
    cache_salt: _Text | None = None
    session_id: str | None = None
    vllm_xargs: dict[str, Any] | None = None


class Completion(Struct):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _ERROR_TYPES[status]
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def event(body: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


class Reply:
    """Builds the bodies of one reply, whole or in chunks."""

    def __init__(self, generation: Generation, options: Options, model: str, chat: bool) -> None:
        self.output_tokens = 0
        self._generation = generation
        self._chat = chat
        streaming = options.stream_options or StreamOptions()
        self._ends_with_usage = streaming.include_usage
        self._always_has_usage = streaming.include_usage and streaming.continuous_usage_stats
        chat_object = "chat.completion.chunk" if options.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        said = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return {**self._body(said, finish_reason), "usage": self._usage()}

    def chunks(self, text: str, finish_reason: str | None) -> bytes:
        """The events that one token causes."""
        said = {"delta": {"content": text}} if self._chat else {"text": text}
        bodies = [self._body(said, finish_reason)]
        if self._chat and self.output_tokens == 1:
            bodies.insert(0, self._body({"delta": {"role": "assistant", "content": ""}}, None))
        if self._always_has_usage:
            bodies = [{**body, "usage": self._usage()} for body in bodies]
        if finish_reason and self._ends_with_usage:
            bodies.append({**self._head, "choices": [], "usage": self._usage()})
        return b"".join(map(event, bodies))

    def _body(self, said: Any, finish_reason: str | None) -> dict[str, Any]:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = self._generation.prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }
