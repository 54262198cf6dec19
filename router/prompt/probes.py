"""Sample requests on which the router's tokens are compared with an engine's."""

import logging
from contextlib import suppress
from typing import Any, NamedTuple

from warmroute.router.prompt.encoder import HARD_TEXT
from warmroute.router.prompt.engine import Engine, EngineRenderer
from warmroute.router.prompt.model_files import ModelFiles
from warmroute.router.prompt.prompt import Kind, NotLocal, PromptError
from warmroute.router.prompt.request import as_fields
from warmroute.router.prompt.template import ChatSettings
from warmroute.router.prompt.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _said(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


TURNS = {"messages": [_said("user", "a"), _said("assistant", "b")] * 3 + [_said("user", "c")]}

_CALL_ID = "call12345"
_FUNCTION = {"name": "f", "arguments": '{"é": 1}'}
_PARAMETERS = {"type": "object", "properties": {"é": {"type": "integer", "description": "A"}}}
_TOOL_USE = {
    "tools": [
        {
            "type": "function",
            "function": {"name": "f", "description": "B", "parameters": _PARAMETERS},
        }
    ],
    "messages": [
        _said("user", "a"),
        _said(
            "assistant",
            "",
            reasoning="b",
            tool_calls=[{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
        ),
        _said("tool", "c", tool_call_id=_CALL_ID),
    ],
}
_PARTS = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]

_PROBES: list[tuple[Kind, dict[str, Any]]] = [
    ("completion", {"prompt": HARD_TEXT}),
    ("chat", TURNS),
    ("chat", {"messages": [_said("user", HARD_TEXT)]}),
    (
        "chat",
        {"messages": [_said("system", "a"), _said("user", _PARTS)], "reasoning_effort": "low"},
    ),
    ("chat", _TOOL_USE),
    ("chat", _TOOL_USE | {"tool_choice": "none"}),
]


class Sample(NamedTuple):
    kind: Kind
    body: dict[str, Any]
    tokens: list[int]


async def ask_for_samples(renderer: EngineRenderer, engine: Engine) -> list[Sample]:
    samples = []
    for kind, body in _PROBES:
        # Many templates refuse a system message or tools, and so do engines with no tool parser.
        with suppress(PromptError):
            if rendered := await renderer.render(engine, kind, as_fields(body), media=False):
                samples.append(Sample(kind, body, rendered.tokens))
    return samples


def keeps_late_system(tokenizer: Tokenizer) -> bool:
    """Whether a system message in mid-conversation is shown where it stands."""
    earlier = [_said("system", "a"), _said("user", "EARLIER")]
    try:
        history, _ = tokenizer.chat_text({"messages": earlier})
        later = [*earlier, _said("system", "LATE"), _said("assistant", "c"), _said("user", "d")]
        text, _ = tokenizer.chat_text({"messages": later})
    except NotLocal:
        return False
    return (
        text.startswith(history.partition("EARLIER")[0]) and "LATE" in text.partition("EARLIER")[2]
    )


def load_agreeing(
    files: ModelFiles, settings: ChatSettings, samples: list[Sample]
) -> tuple[Tokenizer | None, dict[Kind, bool]]:
    """A tokenizer that encodes text as the engine does, and its verdict on each kind sampled."""
    for spec in files.specs:
        try:
            tokenizer = Tokenizer(files, spec, settings)
        except Exception as error:  # `tokenizers` raises nothing narrower.
            logger.warning("Cannot build the tokenizer: %s", error)
            continue
        agrees: dict[Kind, bool] = {}
        for kind, body, expected in samples:
            # What cannot be rendered here goes to the engine anyway.
            with suppress(NotLocal):
                if kind == "chat":
                    tokens = tokenizer.chat_tokens(body)
                else:
                    tokens = tokenizer.text_tokens(body["prompt"])
                agrees[kind] = agrees.get(kind, True) and tokens == expected
        if agrees.get("completion", True):
            return tokenizer, agrees
    return None, {}
