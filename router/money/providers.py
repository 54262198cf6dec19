"""The hosted providers' caching rules."""

import re
from functools import lru_cache
from math import inf
from typing import NamedTuple

# Google states no lifetime for its implicit cache. This is a cautious guess.
DEFAULT_LIFETIMES_S = {"anthropic": 300.0, "openai": 1800.0, "gemini": 300.0, "self-hosted": inf}
# As a multiple of the input price, where a model's list has none.
USUAL_READ = 0.1

_NAMES = {
    "anthropic": re.compile(r"claude|^(sonnet|opus|haiku)"),
    "openai": re.compile(r"(^|[/:])(gpt-\d|chatgpt|o\d\b|codex)"),
    "gemini": re.compile("gemini"),
}
# The first that matches holds.
_MIN_TOKENS = {
    "anthropic": (
        (r"haiku-4[-.]5|opus-4[-.][56]\b", 4096),
        (r"claude-3.*haiku", 2048),
        (r"claude-3|sonnet-4|opus-4(?![-.][7-9]\b)", 1024),
        ("", 512),
    ),
    "openai": (("", 1024),),
    "gemini": ((r"gemini-[3-9]", 4096), ("", 2048)),
}


class Mode(NamedTuple):
    name: str
    provider: str
    lifetime_s: float
    # The price that writes are charged at, and its usual multiple of the input price.
    write_key: str | None = None
    usual_write: float = 1.0
    # Of every price.
    factor: float = 1.0
    pays_storage: bool = False


NAMED_LIFETIME_S = 3600.0
MODES = (
    Mode("Anthropic 5m", "anthropic", 300.0, "write", 1.25),
    Mode("Anthropic 1h", "anthropic", 3600.0, "write_1h", 2.0),
    Mode("Anthropic 5m, batch", "anthropic", 300.0, "write", 1.25, factor=0.5),
    Mode("Anthropic 1h, batch", "anthropic", 3600.0, "write_1h", 2.0, factor=0.5),
    Mode("OpenAI 30m", "openai", 1800.0, "write", 1.25),
    Mode("OpenAI 12h", "openai", 43_200.0, "write_12h", 2.5),
    Mode("Gemini implicit", "gemini", DEFAULT_LIFETIMES_S["gemini"]),
    Mode("Gemini named", "gemini", NAMED_LIFETIME_S, pays_storage=True),
)


@lru_cache(maxsize=1024)
def provider_of(model: str) -> str | None:
    return next((name for name, names in _NAMES.items() if names.search(model.lower())), None)


def usual_min_tokens(model: str, provider: str) -> int:
    rules = _MIN_TOKENS.get(provider, ())
    return next((tokens for names, tokens in rules if re.search(names, model.lower())), 0)


def usual_storage(model: str) -> float:
    """Dollars for a million tokens in a named cache for an hour."""
    return 4.5 if re.search(r"gemini.*-pro", model.lower()) else 1.0
