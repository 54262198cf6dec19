import json

import pytest
from msgspec import Raw

from warmroute.router.tenants.media import with_own_media


def rewritten(name, text):
    return bytes(with_own_media({name: Raw(text.encode())}, "salt")[name]).decode()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("messages", '[{"content": [{"uuid": "one"}]}]'),
        ("messages", r'[{"content": [{"u\u0075id": "one"}]}]'),
        ("messages", '[{"content": [{"uuid": ["one"]}]}]'),
        ("input", '[[{"content": [{"uuid": "one"}]}]]'),
        ("query", '{"content": [{"uuid": "one"}]}'),
    ],
)
def test_a_name_is_replaced_however_it_is_written(name, text):
    assert "uuid" in rewritten(name, text)
    assert "one" not in rewritten(name, text)


def test_the_users_own_words_stay():
    call = {"function": {"arguments": {"uuid": "one", "big": 10**30}}}
    messages = [{"content": '{"uuid": "one"}', "tool_calls": [call]}, {"content": [{"uuid": None}]}]
    assert json.loads(rewritten("messages", json.dumps(messages))) == messages
