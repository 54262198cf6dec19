import json
import random
from functools import partial

from msgspec import Raw
from msgspec.json import Decoder

from warmroute.router.dialects.engine_request import decode
from warmroute.router.errors import ApiError
from warmroute.router.prompt.top_level import split_chat

split = partial(decode, Decoder(dict[str, Raw]))


def message(rng, words):
    said = rng.choices(['"}]', "word", "é", "\\", "\n", '{"messages":[', "1"], k=words)
    return {"role": "user", "content": " ".join(said)}


def outcome(read, body):
    try:
        return {name: bytes(value) for name, value in read(body).items()}
    except ApiError as error:
        return error.message


def test_any_later_body_is_split_as_it_would_be_from_scratch():
    rng = random.Random(0)
    endings = [b"", b"]", b"]}", b"5]}", b",]}", b",5]}", b' ] , "messages" : [{}] }', b"}]}"]
    endings += [b'],"messages":null}', b'],"tools":[{"a":{}}]}', b',{"a":]}', b"]}]"]
    for _ in range(40):
        style = rng.choice([{}, {"indent": 1}, {"separators": (",", ":"), "ensure_ascii": False}])
        opening = rng.choice([b"", b"", b" ", b"\xef\xbb\xbf"])
        before = rng.choice([{}, {"tools": [message(rng, 5000)]}])
        messages = [message(rng, 16_000)]
        for _ in range(4):
            messages.append(message(rng, rng.choice([1, 5000])))
            whole = opening + json.dumps(before | {"messages": messages}, **style).encode()
            cut = whole[: whole.rindex(b"}", 0, -1) + 1]
            changed = whole.replace(b"word", b'wo"d', 1)
            for body in (whole, changed, *(cut + end for end in rng.sample(endings, 4))):
                remembering = partial(split_chat, split=split, tenant="a")
                assert outcome(remembering, body) == outcome(split, body)


def test_only_what_is_new_to_the_tenant_is_parsed():
    rng, lengths = random.Random(1), []

    def counting(body):
        lengths.append(len(body))
        return split(body)

    messages = [message(rng, 30_000)]
    for tenant in ("a", "a", "a", "b"):
        messages.append(message(rng, 3000))
        split_chat(json.dumps({"messages": messages, "n": 1}).encode(), counting, tenant)
    assert [length > 30_000 for length in lengths] == [True, False, False, True]
