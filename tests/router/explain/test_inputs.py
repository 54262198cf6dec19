import gzip
import json
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bodies import BODIES
from tests.support.mutations import Mutator
from tests.support.request_logs import MARKER, as_lines, explained, log
from warmroute.router.explain import cache
from warmroute.router.explain.lines import LogError
from warmroute.router.explain.spans import differences

# Gaps of more than a lifetime, so that a time that is misread shows.
ROWS = log("anthropic", conversations=3, turns=3, sentences=48, gap_s=120)
TEXT = as_lines(ROWS)


@pytest.fixture(scope="module")
def clean():
    report = explained(ROWS)
    assert report.expired_tokens
    return report


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n \r\n").encode(),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        gzip.compress(TEXT.encode("utf-16")),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        ROWS[::-1],
        TEXT.replace('{"timestamp"', '{"cost": NaN, "cut": "\\ud83d", "timestamp"'),
    ],
    ids=range(9),
)
def test_a_log_reads_the_same_however_it_was_saved(clean, content):
    assert explained(content) == clean


def moment(time_s):
    return datetime.fromtimestamp(time_s, UTC)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s, body: body | {"created": s},
        lambda s, body: {"ts": s * 1000, "request": json.dumps(body)},
        lambda s, body: {"custom_id": "a", "params": body, "created_at": moment(s).isoformat()},
        lambda s, body: {"@timestamp": f"{moment(s):%F %T} UTC", "request": {"body": body}},
        lambda s, body: {"Time": f"{moment(s):%d/%b/%Y:%T %z}", "requestBody": body},
        lambda s, body: {"date": f"{moment(s):%a, %d %b %Y %T} GMT", "payload": body},
        lambda s, body: {"startTime": str(s), "messages": {}, "proxy_server_request": body},
        lambda s, body: {"timestamp": s, "input": {"inputBodyJson": body}},
        lambda s, body: {"time_ms": (s - ROWS[0]["timestamp"]) * 1000, "body": body},
    ],
)
def test_wrappers_and_times_of_every_kind(clean, wrap):
    assert explained([wrap(row["timestamp"], row["body"]) for row in ROWS]) == clean


def test_times_from_the_logs_start_say_their_unit(clean):
    rows = [row | {"timestamp": row["timestamp"] - ROWS[0]["timestamp"]} for row in ROWS]
    report = explained(rows)
    assert "read as seconds" in report.notes[0]
    assert replace(report, notes=clean.notes) == clean
    assert explained(rows, small_time_s=1e-3).expired_tokens == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"body": {"mess', "one JSON object a line"),
        (b'{"prompt": "\xff"}', "not UTF-8"),
        (b'{"a":' + b"[" * 100_000, "recursion"),
        (b'{"messages": [5]}', "must be an object"),
        (b'{"prompt": "a", "ts": "01/02/2026"}', "`ts` '01/02/2026' is neither"),
        (b'{"prompt": "a", "usage": {"output_tokens": -1}}', "not a count"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_or_skipped(clean, line, cause):
    content = TEXT.encode() + b"\n" + line
    with pytest.raises(LogError, match=f"log, line 11: .*{cause}"):
        explained(content)
    report = explained(content, skips_bad_lines=True)
    assert report.notes[0].startswith("Bad lines skipped: 1. The first: log, line 11")
    assert report.money == clean.money


def test_other_rows_are_counted_and_left_out():
    others = [{"path": "/v1/models"}, {"model": "text-embedding-3-small", "input": "a"}]
    report = explained([*ROWS, *others])
    assert report.requests == len(ROWS)
    assert "2. The first: log, line 10" in report.notes[0]
    with pytest.raises(LogError, match="holds no requests"):
        explained(others)


def agent_log(dialect, change=lambda turn, step, arguments: arguments):
    """An agent's turns, each a call and its result, as the dialect's SDK writes them."""
    rows = []
    for turn in range(6):
        items = [{"role": "user", "content": "Mend the build. " * 600}]
        for step in range(turn):
            given = change(turn, step, {"path": f"file{step}", "lines": 40})
            text, result = json.dumps(given), f"Step {step} printed this. " * 100
            items += {
                "chat": [
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": text}}],
                    },
                    {"role": "tool", "tool_call_id": "c", "content": result},
                ],
                "responses": [
                    {"type": "reasoning", "encrypted_content": f"{turn}", "summary": []},
                    {"type": "function_call", "name": "f", "arguments": text},
                    {"type": "function_call_output", "output": result},
                ],
                "anthropic": [
                    {"role": "assistant", "content": [{"type": "tool_use", "input": given}]},
                    {"role": "user", "content": [{"type": "tool_result", "content": result}]},
                ],
                "gemini": [
                    {"role": "model", "parts": [{"functionCall": {"name": "f", "args": given}}]},
                    {"role": "user", "parts": [{"functionResponse": {"response": result}}]},
                ],
            }[dialect]
        key = {"responses": "input", "gemini": "contents"}.get(dialect, "messages")
        rows.append(
            {key: items} | ({"model": "claude", **MARKER} if dialect == "anthropic" else {})
        )
    return rows


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "gemini"])
def test_an_agents_calls_and_results_are_read(dialect):
    report = explained(agent_log(dialect))
    assert (report.findings, report.hit_share) == ([], pytest.approx(0.78, abs=0.01))

    def resorted(turn, step, arguments):
        return dict(sorted(arguments.items(), reverse=(turn + step) % 3 == 0))

    (finding,) = explained(agent_log(dialect, resorted)).findings
    assert finding.cause == "key_order"
    assert finding.hit_share == pytest.approx(report.hit_share, abs=0.005)


def test_completions_images_and_salts():
    assert explained([{"prompt": ["a" * 4000, "a" * 4000]}]).hit_share == 0.5
    assert explained([{"prompt": [7] * 500}]).prompt_tokens == 500
    images = [[{"type": "image_url", "image_url": {"url": c * 10**6}}] for c in "AAB"]
    report = explained([{"messages": [{"role": "user", "content": c}]} for c in images])
    assert report.prompt_tokens == pytest.approx(3000, abs=50)
    assert report.hit_share == pytest.approx(1 / 3, abs=0.01)
    assert explained([{"prompt": "a" * 4000, "cache_salt": salt} for salt in "ab"]).hit_share == 0


def test_the_logs_own_counts_replace_the_estimate():
    usage = {
        "input_tokens": 200,
        "cache_read_input_tokens": 900,
        "cache_creation_input_tokens": 100,
    }
    report = explained([{"request": {"prompt": "a" * 4000}, "response": {"usage": usage}}])
    assert (report.prompt_tokens, report.logged_hit_share) == (1200, 0.75)
    assert not report.tokens_are_estimated


def test_the_cache_keeps_what_is_in_use_when_it_must_forget(monkeypatch):
    rows = log(conversations=200, turns=1, sentences=80)
    whole = explained(rows)
    monkeypatch.setattr(cache, "_MOST_PIECES", 20)
    report = explained(rows)
    assert report.hit_share == whole.hit_share
    assert "forgotten" in report.notes[-1]


KEYS = st.sampled_from(
    """body messages input contents prompt system tools role content parts text type source model
    cache_control ttl ts usage prompt_tokens tool_calls function arguments output config""".split()  # noqa: SIM905
)
WORDS = st.sampled_from(["user", "assistant", "tool_result", "claude", "gpt-5", "é" * 300, "", "{"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)
CHANGED = st.dictionaries(KEYS, VALUES, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(CHANGED | VALUES.map(lambda value: {"messages": value}), min_size=1, max_size=3))
def test_any_rows_are_explained_or_refused(changes):
    try:
        report = explained([ROWS[-1]["body"] | change for change in changes])
    except LogError as error:
        assert "line" in str(error) or "holds no requests" in str(error)
    else:
        assert 0 <= report.hit_share <= report.prefix_cache_hit_share <= 1


TEXTS = st.lists(st.sampled_from([b"a", b"b" * 40, b"abc" * 15, bytes(range(50))])).map(b"".join)


@settings(derandomize=True, deadline=None)
@given(TEXTS, TEXTS)
def test_the_differences_turn_one_text_into_the_other(now, was):
    made = bytearray(was)
    for span in reversed(differences(now, was)):
        made[span.was_start : span.was_end] = now[span.start : span.end]
    assert made == now


def test_a_request_has_a_limit_of_media(monkeypatch):
    monkeypatch.setattr("warmroute.router.explain.pieces.MAX_MEDIA", 3)
    rows = [{"messages": [{"role": "user", "content": [{"image": "a"}] * n}]} for n in (3, 4)]
    with pytest.raises(LogError, match="line 2: a request may have at most 3 images"):
        explained(rows)


def test_damaged_rows_of_any_dialect_are_explained_or_refused():
    rng, usage = random.Random(0), {"prompt_tokens": 500, "completion_tokens": 3}
    rows = [{"time": "2026-01-31T09:30:00Z", "body": body, "usage": usage} for _, body in BODIES]
    mutated, outcomes = Mutator(rng, rows), set()
    for row in rng.choices(rows, k=300):
        try:
            report = explained(b"\n".join(mutated(row, spaced=False) for _ in range(2)))
        except LogError as error:
            assert "line" in str(error) or "holds no requests" in str(error)
            outcomes.add("refused")
        else:
            assert 0 <= report.hit_share <= report.prefix_cache_hit_share <= 1
            outcomes.add("explained")
    assert outcomes == {"refused", "explained"}
