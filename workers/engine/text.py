"""Turns output tokens into text as they come, and ends it at a stop string."""

from collections.abc import Callable, Sequence


class TextStream:
    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self.stopped_at: str | None = None
        self._decode = decode
        self._stops = stops
        self._held_chars = max(map(len, stops), default=1) - 1
        # A token's text can depend on the one before, so the last ones read stay as context.
        self._context: list[int] = []
        self._unread: list[int] = []
        self._unsent = ""

    def feed(self, tokens: Sequence[int], last: bool) -> str:
        """The text that is now safe to send."""
        self._unread += tokens
        text = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        # A character's bytes can span tokens.
        if last or (text and not text.endswith("\N{REPLACEMENT CHARACTER}")):
            self._context, self._unread = self._unread, []
            self._unsent += text
        found = [(self._unsent.find(stop), stop) for stop in self._stops if stop in self._unsent]
        if found:
            end, self.stopped_at = min(found)
        else:
            end = max(0, len(self._unsent) - (0 if last else self._held_chars))
        ready, self._unsent = self._unsent[:end], self._unsent[end:]
        return ready
