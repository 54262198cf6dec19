"""A request in any dialect as *pieces*: its tools and content blocks, in the order of its prefix.

A piece is a letter for its kind, then its text. The letter is a capital where a message begins, and
is then padded to about the length of a chat template's framing.

The router's dialects are not used for this. They refuse what only a hosted provider can serve, and
merge the blocks at which such a provider's cache ends.
"""

import re
from array import array
from dataclasses import dataclass, field
from typing import Any

from msgspec.json import encode
from xxhash import xxh3_64_hexdigest

from warmroute.router.explain.lines import Row

BYTES_PER_TOKEN = 4
TOOL, SYSTEM, USER, ASSISTANT, RESULT, TEXT = b"TSUARP"
# An image or a file is its digest, and this filling. Its bytes say nothing of its tokens.
MEDIA_FILLING = bytes(1000 * BYTES_PER_TOKEN)
# No context holds so many, and each takes the room of its filling.
MAX_MEDIA = 10_000

_FRAME_BYTES = 18
_OPENS = {kind: bytes([kind]).ljust(_FRAME_BYTES) for kind in b"TSUARP"}
_GOES_ON = {kind: bytes([kind]).lower() for kind in _OPENS}
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("assistant", "model", "ai"), ASSISTANT),
    **dict.fromkeys(("tool", "function"), RESULT),
    "user": USER,
}
_ROLE_OPENS = {role: _OPENS[kind] for role, kind in _ROLES.items()}
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_TTL_S = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}
# Providers drop earlier turns' reasoning, so a client that drops it too has changed nothing.
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_MEDIA_KEYS = frozenset(
    {"image_url", "input_audio", "file", "file_id", "file_data", "file_url", "source", "video_url"}
    | {"inlineData", "inline_data", "fileData", "image"}
)
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")
_ASSISTANT_TURN = re.compile(b"A+")


@dataclass(slots=True)
class Prompt:
    pieces: list[bytes] = field(default_factory=list)
    # By the index of the last piece that it covers, each marker's lifetime. 0 is the default one.
    markers: dict[int, float] = field(default_factory=dict)
    _opens: bool = True
    _media_count: int = 0

    def add_tools(self, tools: Any) -> None:
        for tool in _as_list(tools):
            if not isinstance(tool, dict):
                raise ValueError("a tool must be an object")
            if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
                self.add_tools(declared)
            else:
                self.pieces.append(_OPENS[TOOL] + _json(tool))
                self._note_marker(tool)

    def add_messages(self, messages: Any) -> None:
        append = self.pieces.append
        for message in _as_list(messages):
            if type(message) is not dict:
                if not isinstance(message, str):
                    raise ValueError("a message must be an object")
                self.add(USER, message)
                continue
            content, role = message.get("content"), message.get("role")
            if type(role) is not str:
                self._add_item(message)
            elif type(content) is str and len(message) == 2 and role in _ROLE_OPENS:
                append(_ROLE_OPENS[role] + content.encode())
            else:
                self.add(_ROLES.get(role.lower(), USER), content or message.get("parts"))
                for call in _as_list(message.get("tool_calls") or message.get("function_call")):
                    self._add_call(call)
                self._note_marker(message)

    def add(self, kind: int, content: Any) -> None:
        self._opens = True
        self._add_parts(kind, content)

    def mark(self, control: Any) -> None:
        if control and self.pieces:
            self.markers[len(self.pieces) - 1] = _ttl_s(control)

    def _add_item(self, item: Row) -> None:
        """One of Responses' items, or Gemini's content, that has no role."""
        kind = str(item.get("type"))
        if "parts" in item or "content" in item:
            if kind not in _REASONING:
                self.add(USER, item.get("parts") or item.get("content"))
        elif kind.endswith("_output"):
            self.add(RESULT, item.get("output"))
        elif kind.endswith("_call"):
            self._opens = True
            self._add_call(item)
        else:
            self.add(USER, item)

    def _add_call(self, call: Any) -> None:
        called = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(called, dict) and isinstance(arguments := called.get("arguments"), str):
            self._put(ASSISTANT, f"{called.get('name')} {arguments}".encode())
        else:
            self._put(ASSISTANT, _json(call))

    def _add_parts(self, kind: int, content: Any) -> None:
        for part in _as_list(content):
            if isinstance(part, str):
                self._put(kind, part.encode())
            elif isinstance(part, dict):
                self._add_block(kind, part)
                self._note_marker(part)
            else:
                self._put(kind, encode(part))

    def _add_block(self, kind: int, block: Row) -> None:
        name, text, source = block.get("type"), block.get("text"), block.get("source")
        if name in _REASONING or block.get("thought") is True:
            return
        if isinstance(text, str):
            self._put(kind, text.encode())
        elif name == "tool_use":
            self._put(kind, f"{block.get('name')} ".encode() + encode(block.get("input")))
        elif name == "tool_result":
            self._add_parts(RESULT, block.get("content") or "")
        elif name == "search_result" or "parts" in block:
            self._add_parts(kind, block.get("content") or block.get("parts"))
        elif isinstance(source, dict) and source.get("type") in ("text", "content"):
            self._add_parts(kind, source.get("data") or source.get("content"))
        elif _MEDIA_KEYS.isdisjoint(block):
            self._put(kind, _json(block))
        else:
            self._media_count += 1
            if self._media_count > MAX_MEDIA:
                raise ValueError(f"a request may have at most {MAX_MEDIA:,} images and files")
            digest = xxh3_64_hexdigest(_json(block))
            self._put(kind, f"[media {digest}]".encode() + MEDIA_FILLING)

    def _put(self, kind: int, text: bytes) -> None:
        self.pieces.append((_OPENS if self._opens else _GOES_ON)[kind] + text)
        self._opens = False

    def _note_marker(self, holder: Row) -> None:
        self.mark(holder.get("cache_control") or holder.get("prompt_cache_breakpoint"))


def read_prompts(body: Row) -> list[Prompt]:
    """One, unless it is a completion with several. Raises ValueError."""
    messages = body.get("messages") or body.get("contents") or body.get("input")
    if not messages:
        return _completions(body["prompt"])
    prompt = Prompt()
    # Google's SDK takes these in `config`.
    config = body["config"] if isinstance(body.get("config"), dict) else body
    if tools := config.get("tools") or body.get("functions"):
        prompt.add_tools(tools)
    if system := body.get("system"):
        prompt.add(SYSTEM, [*filter(None, map(_unbilled, _as_list(system)))])
    elif system := (
        body.get("instructions")
        or config.get("systemInstruction")
        or config.get("system_instruction")
    ):
        prompt.add(SYSTEM, system)
    prompt.add_messages(messages)
    prompt.mark(body.get("cache_control"))
    if not prompt.pieces:
        raise ValueError("the prompt is empty")
    return [prompt]


def asked_lifetime_s(body: Row) -> float:
    """What an OpenAI request asks for as a whole, or 0."""
    return _ttl_s(body.get("prompt_cache_options")) or _TTL_S.get(
        str(body.get("prompt_cache_retention")), 0.0
    )


def _ttl_s(control: Any) -> float:
    return _TTL_S.get(str(control.get("ttl")), 0.0) if isinstance(control, dict) else 0.0


def _completions(given: Any) -> list[Prompt]:
    several = isinstance(given, list) and not isinstance(given[0], int)
    try:
        texts = [
            each.encode() if isinstance(each, str) else array("I", each).tobytes()
            for each in (given if several else [given])
        ]
    except (TypeError, OverflowError):
        raise ValueError("`prompt` must be text or token ids") from None
    return [Prompt([_GOES_ON[TEXT] + text]) for text in texts]


def _unbilled(block: Any) -> Any:
    """Without Claude Code's first line, which Anthropic and warmroute both take out."""
    if isinstance(block, str):
        return _BILLING_LINE.sub("", block)
    if isinstance(block, dict) and isinstance(block.get("text"), str):
        return (text := _unbilled(block["text"])) and block | {"text": text}
    return block


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _json(value: Any) -> bytes:
    if isinstance(value, dict) and not value.keys().isdisjoint(_MARKERS):
        value = {key: each for key, each in value.items() if key not in _MARKERS}
    return encode(value)


def kinds_of(pieces: list[bytes]) -> bytes:
    return bytes([piece[0] for piece in pieces]).upper()


def assistant_turns(kinds: bytes) -> int:
    return len(_ASSISTANT_TURN.findall(kinds))


def text_start(piece: bytes) -> int:
    return _FRAME_BYTES if piece[0] in _OPENS else 1


def place(pieces: list[bytes], at: int) -> str:
    """Where a piece is, in words."""
    kinds = kinds_of(pieces[: at + 1])
    if kinds[-1] == TOOL:
        return f"tool {len(kinds)}"
    if kinds[-1] == TEXT:
        return "the prompt"
    if not (said := kinds.lstrip(b"TS")):
        return "the system prompt"
    number = sum(piece[0] in _OPENS for piece in pieces[len(kinds) - len(said) : at + 1])
    role = {SYSTEM: "system", USER: "user", ASSISTANT: "assistant", RESULT: "tool result"}
    return f"message {number} ({role[kinds[-1]]})"
