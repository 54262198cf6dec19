"""Text to block digests, tokenizing only what follows the longest prefix seen before."""

from array import array
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from itertools import islice, pairwise

from msgspec import Struct

from warmroute.protos.digest import TOKEN_TYPECODE, chain
from warmroute.router.prompt.encoder import Encoder
from warmroute.router.prompt.markers import shared_length
from warmroute.router.prompt.memo import MIN_BYTES, Memo, Prefixes, offsets_from_end
from warmroute.router.prompt.prompt import Slow

_SLICE_BYTES = 64 << 10
# Far more tokens than cutting text at an arbitrary place can add.
_CUT_ERROR_TOKENS = 64
# How far from a place the text can decide which tokens end there, in all but contrived cases.
_REACH_BYTES = 64


class Digested(Struct, frozen=True):
    """All that is needed to go on from a prefix. Of its tokens it keeps less than a block."""

    seed: int
    token_count: int
    digests: dict[int, "array[int]"]
    # By block size, the tokens after the last full block.
    spare: dict[int, "array[int]"]

    def plus(self, tokens: Sequence[int]) -> "Digested":
        if not tokens:
            return self
        digests, spare = {}, {}
        packed = array(TOKEN_TYPECODE, tokens)
        for size, known in self.digests.items():
            pending = self.spare[size] + packed
            new = chain(known[-1] if known else self.seed, pending, size)
            digests[size] = known + array("Q", new) if new else known
            spare[size] = pending[len(new) * size :]
        return Digested(self.seed, self.token_count + len(tokens), digests, spare)

    @property
    def size_bytes(self) -> int:
        digests = self.digests
        return 400 * len(digests) + 8 * sum(map(len, digests.values())) + 4 * sum(digests)


@lru_cache(maxsize=1024)
def nothing_digested(seed: int, *block_sizes: int) -> Digested:
    digests = {size: array("Q") for size in block_sizes}
    return Digested(seed, 0, digests, {size: array(TOKEN_TYPECODE) for size in block_sizes})


class Digester:
    def __init__(self, encoder: Encoder, marker: str | None, max_bytes: int) -> None:
        """`marker` is a token that text can be cut before, from `Encoder.marker`."""
        self._encoder = encoder
        self._marker = marker.encode() if marker else None
        self._memo: Memo[Digested] = Memo(max_bytes)
        self._counts: Memo[int] = Memo(max_bytes // 16)
        # A millisecond or so of work. A thread has a word cache of its own, which is seldom warm.
        self._hurried_bytes = 64 << 10 if encoder.fast else 2 << 10

    def digest(
        self,
        data: bytes,
        start: Digested,
        special: bool,
        context_tokens: int,
        ends: Sequence[int],
        hurried: bool,
    ) -> Digested:
        """`start` followed by UTF-8 `data`, with special tokens around it if `special`.

        `ends` are the places that `count` will be asked about.
        For text far past the context, it gives no digests and a count that is only a lower bound.
        """
        opened = start.plus(self._encoder.opening) if special else start
        if len(data) < MIN_BYTES:
            done = opened.plus(self._encoder.encode([data.decode()])[0])
        else:
            scope = start.seed, special, *start.digests
            done = self._digest_long(data, opened, scope, context_tokens, ends, hurried)
        return done.plus(self._encoder.closing) if special else done

    def _digest_long(
        self,
        data: bytes,
        start: Digested,
        scope: Hashable,
        context_tokens: int,
        ends: Sequence[int],
        hurried: bool,
    ) -> Digested:
        marker, prefixes = self._marker, Prefixes(scope, data)
        at, done = 0, None
        if marker:
            at, done = self._memo.longest(prefixes, offsets_from_end(data, marker))
        if hurried and len(data) - at > self._hurried_bytes:
            raise Slow
        done = done or start
        if at_least := self._overflow(data, at, context_tokens - done.token_count):
            return Digested(start.seed, done.token_count + at_least, start.digests, start.spare)

        cuts = _cuts_worth_keeping(data, marker, at, ends) if marker else []
        pieces = [data[low:high].decode() for low, high in pairwise([at, *cuts, len(data)])]
        tokens, highs = self._encoder.encode(pieces)
        low = 0
        for cut, high in zip(cuts, highs, strict=False):
            done, low = done.plus(tokens[low:high]), high
            self._memo.keep(prefixes.key(cut), done, done.size_bytes)
        return done.plus(tokens[low:])

    def count(
        self, data: bytes, ends: Sequence[int], start: Digested, special: bool, hurried: bool
    ) -> dict[int, int]:
        """How many tokens lie wholly before each of `ends`, once `data` has been digested."""
        prefixes = Prefixes((start.seed, special, *start.digests), data)
        opening = len(self._encoder.opening) if special else 0
        return {end: self._count(data, end, prefixes, opening, hurried) for end in sorted(ends)}

    def _count(self, data: bytes, end: int, prefixes: Prefixes, opening: int, hurried: bool) -> int:
        at, done = 0, None
        if marker := self._marker:
            cuts = offsets_from_end(data, marker, end=end + len(marker))
            # The nearest cut is nearly always known, and looking at others means hashing again.
            at, done = self._memo.longest(prefixes, cuts, first=1)
        before = done.token_count if done else opening
        if at == end:
            return before
        key = end - at, prefixes.key(min(end + _REACH_BYTES, len(data))), at
        if (count := self._counts.get(key)) is None:
            if hurried and end - at > self._hurried_bytes:
                raise Slow
            near = max(end - _REACH_BYTES, at)
            spans = (at, end), (near, end), (near, end + _REACH_BYTES)
            tokens, (a, b, _) = self._encoder.encode(
                [data[low:high].decode(errors="ignore") for low, high in spans]
            )
            # The last tokens before `end` may change with the text after it.
            count = a - (b - a) + self._within(tokens[a:b], tokens[b:])
            self._counts.keep(key, count, 0)
        return before + count

    def _within(self, short: Sequence[int], long: Sequence[int]) -> int:
        """How many of a text's tokens lie within a start of it, which alone has `short`."""
        count = shared_length(short, long)
        if count < len(short):
            spell = partial(self._encoder.decode, skips_special=False)
            text = spell(short)
            while count < len(long) and text.startswith(spell(long[: count + 1])):
                count += 1
        return count

    def before(self, data: bytes, end: int) -> bytes:
        """The longest start of `data` whose tokens cannot depend on anything from `end` on."""
        return data[: max(data.rfind(self._marker, 0, end), 0)] if self._marker else b""

    def _overflow(self, data: bytes, start: int, room_tokens: int) -> int:
        """A lower bound past `room_tokens` on the tokens from `start`, or 0 if none is found."""
        if len(data) - start < max(8 * room_tokens, _SLICE_BYTES):
            return 0
        count = 0
        for at in range(start, len(data), _SLICE_BYTES):
            piece = data[at : at + _SLICE_BYTES].decode(errors="ignore")
            count += len(self._encoder.encode([piece])[0]) - _CUT_ERROR_TOKENS
            if count > max(room_tokens, 0):
                return count
        return 0


def _cuts_worth_keeping(data: bytes, marker: bytes, start: int, ends: Sequence[int]) -> list[int]:
    # The next turn goes on from the last cut, or from the one before if the last message changes.
    cuts = set(islice(offsets_from_end(data, marker, start), 2))
    for end in ends:
        cuts.add(data.rfind(marker, start + 1, end + len(marker)))
    if start == 0:
        # Other conversations go on from the end of the system prompt, at one of the first two.
        first = data.find(marker, 1)
        cuts |= {first, data.find(marker, first + 1)}
    return [cut for cut in sorted(cuts) if cut >= MIN_BYTES // 2]
