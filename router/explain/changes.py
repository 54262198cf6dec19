"""Says what kind of thing has changed between two versions of a text."""

import re
from typing import NamedTuple

import numpy as np

from warmroute.router.explain.causes import Cause
from warmroute.router.explain.spans import Span, differences

_CONTEXT_BYTES = 48
_LONGEST_VALUES_BYTES = 600
# A change of this length is more than a name or a setting.
_PASSAGE_BYTES = 160
_LONGEST_SECTION_BYTES = 8000

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_VALUE = re.compile(
    rf"""
    (?P<uuid>[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}})
    | (?P<time>
        \d{{1,4}}(?P<mark>[-/.])\d\d?(?P=mark)\d{{1,4}}(?:t(?=\d))?
        | \d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\ ?[ap]\.?m\b)? | \b\d\d?\ ?[ap]m\b
        | \b20\d{{6}}(?:[t_-]?\d{{4,6}}z?)?\b | \b(?:1[5-9]|2[01])\d{{8}}(?:\d{{3}})*(?:\.\d+)?\b
        | \b(?:{_DAY}\ (?:of\ )?{_MONTH}|{_MONTH}\ +{_DAY}\b)(?:,?\ \d{{4}})? | \b{_MONTH}\ \d{{4}}
        | \b(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\b
        | \d+(?:\.\d+)?\ ?(?:(?:second|minute|hour|day)s?\b|年|月|日|时|時|分|秒)
    )
    | (?P<id>
        (?:\b|_)(?:(?:request|session|conversation|trace|user|chat|thread|run)?-?id|uuid|nonce)
            ["']?\ ?[:=\#>]\ ?["']?[\w-]+
        | \b(?:id|session|conversation|request|trace|thread|chat|run|ticket)
            \W{{1,4}}[a-z_-]*\d[\w-]*
        | \b(?=[a-z_-]*\d)[a-z][\w-]{{7,}} | \b\d\w{{7,}} | \b[a-f]{{8,}}\b | (?<==)[0-9a-f]{{4,}}\b
    )
    """.encode(),
    re.IGNORECASE | re.VERBOSE,
)
_TOPIC = (
    rb"(?:memor(?:y|ies)|remember|retriev|citation|sources?\b|context\b|documents?\b|\bdocs?\b"
    rb"|search.results?|knowledge|scratchpad|\bnotes\b|\bfacts\b|excerpt|passage|snippet|to-?do"
    rb"|references|summary)"
)
_MENTION = re.compile(_TOPIC + rb"|\[\d+\]", re.IGNORECASE)
_HEADING = re.compile(
    rb"^ *(?:(?:#+ |<(?!/)|\[|\*\*|==|--)[^\n]{0,40}?%b|[^\n.]{0,40}?%b[^\n.]{0,40}:\s*$)"
    % (_TOPIC, _TOPIC),
    re.IGNORECASE | re.MULTILINE,
)
_TAG = re.compile(rb" *<([\w-]+)")
_JSON_KEY = re.compile(rb"""["'] ?:""")


class Change(NamedTuple):
    cause: Cause
    # Where the texts first differ.
    at: int
    was_at: int
    # What a fix would take out of the prefix. Nothing, if it only puts text in order.
    start: int
    end: int


def changes(now: bytes, was: bytes) -> list[Change]:
    """In order. Passages that differ are taken together, with whatever happens to match between
    them: two searches may find one document, but it is no part of the fixed text."""
    spans = differences(now, was)
    found: list[Change] = []
    passages: list[Span] = []
    for span in spans:
        if causes := _values(now, was, span):
            found += [Change(c, span.start, span.was_start, *_line(now, span)) for c in causes]
        elif passages and span.start - passages[-1].end < len(now) / 2:
            passages[-1] = passages[-1]._replace(end=span.end, was_end=span.was_end)
        else:
            passages.append(span)
    if len(passages) > 1:
        whole = passages[0]._replace(end=passages[-1].end, was_end=passages[-1].was_end)
        passages = [whole] if _is_shuffled(now, was, whole) else passages
    for span in passages:
        change = _passage(now, was, span)
        found = [each for each in found if not change.start <= each.at < span.end]
        if change.start == span.start < change.end and (cause := _begins_in_value(now, span.start)):
            found.append(change._replace(cause=cause, end=span.start))
        found.append(change)
    return sorted(found, key=lambda change: change.at)


def _values(now: bytes, was: bytes, span: Span) -> list[Cause]:
    """The kinds of value that differ, if nothing else does."""
    if max(span.end - span.start, span.was_end - span.was_start) > _LONGEST_VALUES_BYTES:
        return []
    before = now[max(0, span.start - _CONTEXT_BYTES) : span.start]
    after = now[span.end : span.end + _CONTEXT_BYTES]
    rest, values = _split(before + now[span.start : span.end] + after)
    was_rest, was_values = _split(before + was[span.was_start : span.was_end] + after)
    if rest != was_rest:
        return []
    differing = (ours for ours, theirs in zip(values, was_values, strict=True) if ours != theirs)
    return list(dict.fromkeys(cause for cause, _ in differing))


def _split(text: bytes) -> tuple[list[bytes], list[tuple[Cause, bytes]]]:
    rest, values, end = [], [], 0
    for value in _VALUE.finditer(text):
        rest.append(text[end : value.start()])
        values.append((Cause.TIMESTAMP if value["time"] else Cause.ID, value[0]))
        end = value.end()
    return [*rest, text[end:]], values


def _begins_in_value(text: bytes, at: int) -> Cause | None:
    """A clock or a UUID just ahead of a passage is a cause of its own."""
    for value in _VALUE.finditer(text, max(0, at - _CONTEXT_BYTES), at + _CONTEXT_BYTES):
        if value.start() <= at < value.end():
            if value["time"] and b":" in value[0]:
                return Cause.TIMESTAMP
            if re.search(rb"(?:-\w{4}){3}-", value[0]):
                return Cause.ID
    return None


def _is_shuffled(now: bytes, was: bytes, span: Span) -> bool:
    ours = now[span.start : span.end].translate(None, b" \n")
    theirs = was[span.was_start : span.was_end].translate(None, b" \n")
    if len(ours) != len(theirs) or (len(ours) < 8 and ours != theirs):
        return False
    counts = [np.bincount(np.frombuffer(text, np.uint8)) for text in (ours, theirs)]
    return np.array_equal(counts[0], counts[1])


def _passage(now: bytes, was: bytes, span: Span) -> Change:
    start, end = span.start, span.end
    near = now[max(0, start - 2 * _CONTEXT_BYTES) : min(end, start + 400) + _CONTEXT_BYTES]
    if _is_shuffled(now, was, span):
        cause = Cause.KEY_ORDER if _JSON_KEY.search(near) else Cause.TEXT_ORDER
        return Change(cause, start, span.was_start, start, start)
    if section := _section(now, span):
        return Change(Cause.RETRIEVAL, start, span.was_start, *section)
    is_long = max(end - start, span.was_end - span.was_start) >= _PASSAGE_BYTES
    # A text with nothing left of the other is another prompt, and not one with something put in.
    is_inserted = is_long and len(now) - (end - start) >= _PASSAGE_BYTES
    cause = Cause.RETRIEVAL if is_inserted or _MENTION.search(near) else Cause.CHANGING_TEXT
    return Change(cause, start, span.was_start, start, end)


def _section(text: bytes, span: Span) -> tuple[int, int] | None:
    """The section that holds a span, if its heading speaks of retrieval or memory."""
    earliest = max(0, span.start - _LONGEST_SECTION_BYTES)
    paragraph = text.rfind(b"\n\n", earliest, span.start)
    # A blank line may follow the heading.
    first = text.rfind(b"\n", earliest, max(paragraph, 0)) + 1 or earliest
    headings = [each.start() for each in _HEADING.finditer(text, first, span.start + 1)]
    for start in headings:
        if tag := _TAG.match(text, start):
            close = text.find(b"</%b>" % tag[1], start, span.end + _LONGEST_SECTION_BYTES)
            if close >= span.start:
                return start, max(close, span.end)
    if not headings or re.search(rb"\n#|</", text[headings[-1] : span.start]):
        return None
    return headings[-1], span.end


def _line(text: bytes, span: Span) -> tuple[int, int]:
    """A value would be moved with its label, if the two have a line to themselves."""
    earliest = max(0, span.start - _CONTEXT_BYTES)
    start = text.rfind(b"\n", earliest, span.start)
    end = text.find(b"\n", span.end, span.end + _CONTEXT_BYTES)
    return start + 1 if start >= 0 or not earliest else span.start, max(end, span.end)
