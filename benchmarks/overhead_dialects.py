"""One chat as each dialect's clients would send it. Each has a `seed`, for the stub engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    model: str
    messages: list[dict[str, str]]
    streams: bool
    output_tokens: int
    seed: int


def _chat(chat: Chat) -> tuple[str, Json]:
    options = {"stream": chat.streams, "max_tokens": chat.output_tokens, "seed": chat.seed}
    return "/v1/chat/completions", {"model": chat.model, "messages": chat.messages, **options}


def _anthropic(chat: Chat) -> tuple[str, Json]:
    return "/v1/messages", _chat(chat)[1]


def _anthropic_marked(chat: Chat) -> tuple[str, Json]:
    """As a coding agent marks a turn: on its last message, and on the one before it."""
    path, body = _anthropic(chat)
    control = {"cache_control": {"type": "ephemeral"}}
    marked = [
        {"role": each["role"], "content": [{"type": "text", "text": each["content"], **control}]}
        for each in chat.messages[-2:]
    ]
    return path, body | {"messages": [*chat.messages[:-2], *marked]}


def _responses(chat: Chat) -> tuple[str, Json]:
    """With `store` off, as clients that send their whole history have it."""
    options = {"stream": chat.streams, "max_output_tokens": chat.output_tokens, "seed": chat.seed}
    return "/v1/responses", {"model": chat.model, "input": chat.messages, "store": False, **options}


def _responses_stored(chat: Chat) -> tuple[str, Json]:
    """As the SDK sends it by default: the input is on disk before the reply ends."""
    path, body = _responses(chat)
    return path, body | {"store": True}


def _gemini(chat: Chat) -> tuple[str, Json]:
    method = "streamGenerateContent?alt=sse" if chat.streams else "generateContent"
    contents = [
        {
            "role": "user" if each["role"] == "user" else "model",
            "parts": [{"text": each["content"]}],
        }
        for each in chat.messages
    ]
    options = {"maxOutputTokens": chat.output_tokens, "seed": chat.seed}
    body = {"contents": contents, "generationConfig": options}
    return f"/v1beta/models/{chat.model}:{method}", body


# Each gives a request's path and body.
DIALECTS: dict[str, Callable[[Chat], tuple[str, Json]]] = {
    "chat": _chat,
    "Anthropic": _anthropic,
    "marked": _anthropic_marked,
    "Responses": _responses,
    "stored": _responses_stored,
    "Gemini": _gemini,
}
