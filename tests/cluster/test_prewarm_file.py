import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.cluster.errors import UserError
from warmroute.cluster.prewarm_file import api_of, read_bodies

BODIES = [{"prompt": "größe\u2028\n"}, {"input": "b"}]
LINES = "\n".join(json.dumps(body, ensure_ascii=False) for body in BODIES)


def read(folder, data):
    path = folder / "f.json"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_bodies(path)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (LINES, [1, 2]),
        (LINES.encode("utf-8-sig"), [1, 2]),
        (LINES.encode("utf-16"), [1, 2]),
        ("\r\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n", [2, 4]),
        (LINES.replace("\n", "\r"), [1, 2]),
        (json.dumps(BODIES), [1, 1]),
        (json.dumps(BODIES, indent=2) + "\n", [2, 5]),
        ("\n".join(json.dumps(body, indent=2) for body in BODIES), [1, 4]),
    ],
)
def test_each_way_of_saving_gives_the_same_bodies(tmp_path, data, lines):
    assert read(tmp_path, data) == list(zip(lines, BODIES, strict=True))


@pytest.mark.parametrize(
    ("data", "problems"),
    [
        (
            '{"a": 1\n{"b": 2}\n5\n{c}',
            [":1: not valid JSON", ":3: a request must", ":4: not valid"],
        ),
        ('[\n{"a": 1},\n"x"]', [":3: a request must be a JSON object"]),
        ('[\n{"a": 1},\n{"b": 2}', [":3: the file opens an array"]),
        ('{"a":' + "[" * 100_000, [":1: not valid JSON: it is nested too deeply"]),
        ('{}\n{"a": "é"}'.encode("latin-1"), [":2: not UTF-8"]),
        (" \n", [" holds no requests"]),
        ("{x\n" * 100_000, [f":{line}: not valid JSON" for line in range(1, 11)]),
    ],
    ids=range(7),
)
def test_bad_rows_are_named_by_line(tmp_path, data, problems):
    with pytest.raises(UserError) as caught:
        read(tmp_path, data)
    for said, problem in zip(caught.value.message.splitlines(), problems, strict=True):
        assert said.startswith(f"{tmp_path / 'f.json'}{problem}")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text('{}[]",:\n 1a\\', max_size=20))
def test_any_text_gives_objects_or_a_message(tmp_path_factory, text):
    try:
        bodies = read(tmp_path_factory.getbasetemp(), text)
    except UserError as error:
        assert "f.json" in error.message
    else:
        assert bodies and all(isinstance(body, dict) for _, body in bodies)


@pytest.mark.parametrize(
    ("body", "api"),
    [
        ({"messages": [{"role": "user", "content": "x"}]}, "chat"),
        ({"messages": 5, "tools": [5]}, "chat"),
        ({"messages": [], "system": "x"}, "messages"),
        ({"messages": [], "tools": [{"input_schema": {}}]}, "messages"),
        ({"messages": [{"content": [{"type": "tool_result"}]}]}, "messages"),
        ({"contents": []}, "gemini"),
        ({"input": "x", "prompt": {"id": "p"}}, "responses"),
        ({"prompt": "x"}, "completions"),
        ({}, None),
    ],
)
def test_the_api_is_told_from_the_fields(body, api):
    assert api_of(body) == api
