from array import array
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.protos.digest import TOKEN_TYPECODE, chain, seed

quick = settings(derandomize=True, deadline=None)
any_tokens = st.lists(st.integers(0, 2**32 - 1), max_size=40)
few_tokens = st.lists(st.integers(0, 1), max_size=8)
sizes = st.integers(1, 4)


def test_digests_are_the_same_in_every_process_and_release():
    assert seed("m") == 12945727299226045905
    assert chain(seed("m"), range(9), 4) == [10914342134204447850, 1467031294403642708]


@quick
@given(few_tokens, few_tokens, few_tokens, sizes)
def test_two_digests_are_equal_just_when_all_before_them_is(stem, one, other, size):
    def prefixes(tokens):
        ends = range(size, len(tokens) + 1, size)
        return zip(chain(0, tokens, size), (tokens[:end] for end in ends), strict=True)

    for ours, theirs in product(prefixes(stem + one), prefixes(stem + other)):
        assert (ours[0] == theirs[0]) == (ours[1] == theirs[1])


@quick
@given(any_tokens, sizes, st.integers(0, 40))
def test_a_chain_continues_from_any_of_its_digests(tokens, size, blocks):
    head = chain(7, tokens[: blocks * size], size)
    tail = chain([7, *head][-1], tokens[blocks * size :], size)
    assert head + tail == chain(7, array(TOKEN_TYPECODE, tokens), size)


def test_model_adapter_and_salt_never_alias():
    keys = list(product(["a", "b", "ab"], [None, "a", "b"], [None, "a", "b"]))
    assert len({chain(seed(*key), [1, 2], 2)[0] for key in keys}) == len(keys)


def test_an_empty_salt_is_no_salt():
    assert seed("m", salt="") == seed("m")
