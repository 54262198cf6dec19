import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.builtin import MODEL, tokenizer
from warmroute.benchmarks import jsonl
from warmroute.benchmarks.traces import read_trace
from warmroute.benchmarks.workload import BenchError

OPENER = {"timestamp": 500, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]}
TRACE = [
    OPENER | {"session_id": "a"},
    {"timestamp": 2500, "input_length": 513, "output_length": 0, "hash_ids": [7, 2]},
    {"session_id": "a", "delay": 250, "input_length": 900, "output_length": 4, "hash_ids": [1, 3]},
]
SYSTEM = {"role": "system", "content": "Answer in one short sentence. " * 40}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(question, **fields):
    return {"model": "m", "messages": [SYSTEM, {"role": "user", "content": question}], **fields}


@pytest.fixture
def read(tmp_path):
    def read(content, name="sample.jsonl", **options):
        content = lines(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / name, **options)

    return read


def test_trace_rows_become_requests(read):
    workload = read(TRACE)
    first, second, third = workload.requests
    assert (workload.name, workload.block_tokens) == ("sample", 512)
    assert (first.prompt_tokens, first.output_tokens, first.arrival_s) == (600, 9, 0)
    assert (second.output_tokens, second.arrival_s, second.after) == (1, 2, None)
    assert (third.arrival_s, third.after, third.delay_s, third.session) == (None, 0, 0.25, "a")
    assert third.blocks[0] == first.blocks[0]
    assert second.blocks[1] != first.blocks[1], "the same id after another prefix is no match"


def test_files_as_they_are_saved_read_the_same(read):
    clean = read(TRACE)
    assert read("\ufeff" + lines(TRACE).replace("\n", " \r\n\r\n")) == clean
    assert read(lines(TRACE).rstrip()) == clean
    assert read(gzip.compress(lines(TRACE).encode()), "sample.JSONL.GZ") == clean
    assert read(lines(TRACE).replace("600", '"600"').replace("900", "900.0")) == clean


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"{broken", "one JSON object a line"),
        (b"[1]", "one JSON object a line"),
        (b'{"session_id": "\xff"}', "not UTF-8"),
        (b'{"a":' + b"[" * 100_000, "recursion"),
        (OPENER | {"input_length": -1}, "input_length"),
        (OPENER | {"input_length": 0, "hash_ids": []}, "at least 1"),
        (OPENER | {"output_length": 10**12}, "output_length"),
        (OPENER | {"timestamp": "nan"}, "timestamp"),
        (OPENER | {"hash_ids": [1, 2, 3]}, "--block-tokens"),
        (OPENER | {"timestamp": None, "delay": 5, "session_id": "new"}, "earlier row"),
        (chat("Hi"), "input_length"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    row = row if isinstance(row, bytes) else json.dumps(row).encode()
    with pytest.raises(BenchError, match=f"line 3: .*{cause}"):
        read(lines([OPENER]).encode() + b"\n" + row)


def test_unreadable_files_say_why(read):
    with pytest.raises(BenchError, match="holds no requests"):
        read("\n")
    with pytest.raises(BenchError, match="Cannot read"):
        read(gzip.compress(lines(TRACE).encode())[:-12], "cut.jsonl.gz")


def test_limits_are_enforced(read, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINES", 2)
    with pytest.raises(BenchError, match="line 3: a file may have at most 2 lines"):
        read(TRACE)
    monkeypatch.setattr("warmroute.router.explain.lines.MAX_LINE_CHARACTERS", 50)
    with pytest.raises(BenchError, match="line 1: a line must be under 50"):
        read(TRACE)


def test_a_log_is_estimated_and_says_so(read):
    workload = read([chat("One?", max_tokens=7), chat("Two?"), chat("One?", cache_salt="s")])
    first, second, salted = workload.requests
    assert any("estimated" in note for note in workload.notes)
    assert first.prompt_tokens == pytest.approx(300, abs=10)
    assert first.blocks[:-1] == second.blocks[:-1]
    assert first.blocks[-1] != second.blocks[-1]
    assert not set(first.blocks) & set(salted.blocks)
    assert [r.output_tokens for r in workload.requests] == [7, 256, 256]
    assert [r.arrival_s for r in workload.requests] == [0, 1, 2]


def test_a_log_is_counted_with_the_models_tokenizer(read):
    workload = read([chat("One?"), {"prompt": ["a b", "c"]}, {"prompt": [5, 6, 7]}], model=MODEL)
    lengths = [request.prompt_tokens for request in workload.requests]
    assert lengths == [len(tokenizer().chat_tokens(chat("One?"))), 2, 1, 3]
    assert not any("estimated" in note for note in workload.notes)


def test_a_folder_with_no_tokenizer_is_named(read, tmp_path):
    with pytest.raises(BenchError, match="Cannot load the tokenizer"):
        read([chat("One?")], model=str(tmp_path))


def test_images_differ_but_do_not_count_by_their_bytes(read):
    parts = [[{"type": "image_url", "image_url": {"url": c * 100_000}}] for c in "AB"]
    first, second = read([chat(part) for part in parts]).requests
    assert first.prompt_tokens < 400
    assert first.blocks != second.blocks


@pytest.mark.parametrize(
    "times",
    [
        ("2026-01-31T09:30:00Z", "2026-01-31T10:30:01.5+01:00"),
        ("2026-01-31 09:30:00", "2026-01-31 09:30:01,500"),
        (1_769_851_800, "1769851801.5"),
        (1_769_851_800_000, 1_769_851_801_500),
        (0, 1500),
    ],
)
def test_wrapped_bodies_keep_their_times_and_usage(read, times):
    usage = {"usage": {"completion_tokens": 12}}
    first, second = read(
        [
            {"timestamp": times[0], "body": chat("One?", max_tokens=99), "response": usage},
            {"timestamp": times[1], "request": json.dumps(chat("One?"))},
        ]
    ).requests
    assert (first.output_tokens, first.arrival_s, second.arrival_s) == (12, 0, 1.5)
    assert first.blocks == second.blocks


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("Two?"), "every row has a `timestamp`"),
        (chat("Two?", timestamp="01/02/2026"), "neither a Unix time"),
        ({"timestamp": 1, "text": "x"}, "`messages`, `prompt`"),
    ],
)
def test_a_bad_log_row_is_named_by_its_line(read, row, cause):
    with pytest.raises(BenchError, match=f"line 2: .*{cause}"):
        read([chat("One?", timestamp=0), row])


KEYS = st.sampled_from(
    [*OPENER, "delay", "session_id", "body", "messages", "content", "text", "prompt", "usage"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([OPENER, chat("Hi"), {}]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_row_is_read_whole_or_refused(read, base, changes):
    try:
        workload = read([base | changes])
    except BenchError as error:
        assert "line 1" in str(error)
    else:
        for request in workload.requests:
            assert len(request.blocks) == -(-request.prompt_tokens // workload.block_tokens) > 0
