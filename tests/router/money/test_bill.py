import pytest

from tests.support.request_logs import MARKER, START_S, explained
from warmroute.router.money.prices import Overrides, find_price
from warmroute.router.money.providers import MODES

SONNET = "claude-sonnet-5-5"


def money(calls=10, gap_s=60, tokens=100_000, model=SONNET, output=0, **options):
    """The same prefix, again and again."""
    content = [{"type": "text", "text": "word" * tokens, **MARKER}]
    body = {"model": model, "messages": [{"role": "user", "content": content}]}
    usage = {"prompt_tokens": tokens, "completion_tokens": output}
    rows = [{"ts": START_S + n * gap_s, "body": body, "usage": usage} for n in range(calls)]
    result = explained(rows, **options).money
    return result, {mode.mode: mode for mode in result.modes}


def test_the_worked_example():
    prices = Overrides(for_all={"input": 2, "write": 2.5, "read": 0.1})
    for total, modes in (money(), money(model="claude-next", prices=prices)):
        assert (total.uncached_cost, total.logged_cost) == (2.0, 0.34)
        assert (modes["Anthropic 5m"].cost, modes["Anthropic 5m"].break_even_calls) == (0.34, 2)
        assert (modes["Anthropic 1h"].cost, modes["Anthropic 1h"].break_even_calls) == (0.49, 3)
        assert modes["Anthropic 5m, batch"].cost == 0.17
        assert total.best_mode == "Anthropic 5m"


def test_a_call_every_two_hours_costs_more_than_no_cache():
    total, modes = money(gap_s=7200)
    assert (total.logged_cost, modes["Anthropic 1h"].cost) == (2.5, 4.0)
    assert [name for name, mode in modes.items() if not mode.costs_more] == [
        "OpenAI 12h",
        "Gemini implicit",
    ]
    assert total.best_mode is None
    assert total.advice.startswith("Caching costs you more")


def test_the_lifetime_follows_the_gaps():
    total, _ = money(gap_s=1200)
    assert total.best_mode == "Anthropic 1h"
    assert total.advice.startswith("As logged, caching costs you more")
    assert total.returns_within_s == {300: 0, 1800: 1, 3600: 1, 43_200: 1}
    assert money(gap_s=7200, model="gpt-6-sol")[0].best_mode == "OpenAI 12h"


def test_output_is_never_discounted_but_by_the_batch():
    total, modes = money(output=1000)
    assert (total.output_cost, total.uncached_cost) == (0.1, 2.1)
    assert (modes["Anthropic 5m"].cost, modes["Anthropic 5m, batch"].cost) == (0.44, 0.22)


def test_a_named_cache_pays_for_its_hours():
    _, modes = money(gap_s=1800, model="gemini-2.5-flash")
    assert modes["Gemini implicit"].cost == 0.3
    assert modes["Gemini named"].cost == pytest.approx(0.03 + 9 * 0.003 + 0.1 * 4.5)


def test_each_provider_has_its_minimum():
    _, modes = money(tokens=1500)
    assert [modes[name].hit_share for name in ("OpenAI 30m", "Gemini implicit")] == [0.9, 0]
    assert money(tokens=1500, model="claude-haiku-4-5")[0].best_mode is None


def test_a_long_prompt_pays_its_tier():
    assert money(1, tokens=200_000, model="claude-sonnet-4-5")[0].uncached_cost == 0.6
    assert money(1, tokens=250_000, model="claude-sonnet-4-5")[0].uncached_cost == 1.5


def test_openais_older_models_write_for_nothing():
    price = find_price("gpt-4o", Overrides())
    assert [(price.write(m), price.read(m)) for m in MODES if m.provider == "openai"] == [
        (1, 0.5)
    ] * 2


@pytest.mark.parametrize(
    "name",
    [
        "anthropic/claude-sonnet-4-5",
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "claude-sonnet-4-5@20250929",
    ],
)
def test_a_gateways_name_finds_the_list_price(name):
    assert find_price(name, Overrides()).input[0] == (0, 3)


def test_a_model_with_no_price_says_so():
    total, _ = money(model="org/own")
    assert total.prices == {"org/own": {"input": 1, "source": "stand-in"}}
    assert "No list price for org/own" in total.notes[0]
