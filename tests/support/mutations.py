"""Seeded damage to JSON that was valid, of kinds that Python's own values cannot all express."""

import json

# fmt: off
ODD_VALUES = [
    b"null", b"true", b"false", b"0", b"-1", b"1", b"2", b"1.5", b"-0.0", b"1e308", b"1e999",
    b"4294967296", b"9223372036854775808", b"1" + b"0" * 400, b"9" * 5000, b'""', b'" "', b'"0"',
    b'"inf"', b'"nan"', b'"\\u0000"', b'"\\ud83d"', b'"\\ud83d\\ude00"', b'"\xff"',
    b'"%s%d{}"', b'"\\n\\ndata: {"', '"\u2028日本"'.encode(), b'"' + b"a" * 2000 + b'"',
    b"[null]", b"[[]]", b"[{}]", b'[""]', b"[0]", b'{"":null}', b'{"\xff":1}', b'{"a":1e999}',
    b'{"a":"\xff"}', b'{"type":[]}', b'{"uuid":1}', b"[\n]", b"{\r\n}", b"[]", b"{}",
    b'"\xed\xa0\xbd"',
]
# fmt: on
_NESTS = [(b"[", b"]"), (b'{"a":', b"}"), (b'{"items":', b"}"), (b'{"content":[', b"]}")]
# Around those at which Python's recursion limit stops a parser, or a walk of what it has made.
_DEPTHS = [range(230, 250), range(300, 335), range(440, 500), range(900, 1000)]


def values_in(value):
    yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from values_in(each)


class Mutator:
    """Draws on the keys and values of all its `samples`, so that they turn up in wrong places."""

    def __init__(self, rng, samples):
        self._rng = rng
        self._values = [each for sample in samples for each in values_in(sample)]
        objects = [each for each in self._values if isinstance(each, dict)]
        self._fields = [field for each in objects for field in each.items()]

    def __call__(self, sample, spaced=True):
        """JSON of `sample`, with up to three changes. With `spaced`, it may have line breaks."""
        rng = self._rng
        root = json.loads(json.dumps(sample))
        for _ in range(rng.choice([1, 1, 2, 3])):
            self._change(rng.choice([v for v in values_in(root) if isinstance(v, dict | list)]))
        return _dump(root, rng.choice([b"", b"", b"\r\n "]) if spaced else b"")

    def _change(self, holder):
        rng = self._rng
        places = list(holder) if isinstance(holder, dict) else range(len(holder))
        action = rng.random()
        if places and action < 0.2:
            del holder[rng.choice(places)]
        elif places and action < 0.75:
            holder[rng.choice(places)] = self._value()
        elif isinstance(holder, list):
            holder.insert(rng.randint(0, len(holder)), self._value())
        else:
            key, value = rng.choice(self._fields)
            holder[key] = json.loads(json.dumps(value)) if action < 0.9 else self._value()

    def _value(self):
        rng = self._rng
        if (kind := rng.random()) < 0.6:
            return rng.choice(ODD_VALUES)
        if kind < 0.85:
            return json.loads(json.dumps(rng.choice(self._values)))
        (opening, closing), depth = rng.choice(_NESTS), rng.choice(rng.choice(_DEPTHS))
        return opening * depth + b"{}" + closing * depth


def _dump(value, space):
    if isinstance(value, dict):
        fields = (b"%b:%b" % (json.dumps(k).encode(), _dump(v, space)) for k, v in value.items())
        return b"{%b%b}" % (space, b",".join(fields))
    if isinstance(value, list):
        return b"[%b%b]" % (b",".join(_dump(each, space) for each in value), space)
    return value if isinstance(value, bytes) else json.dumps(value).encode()
