import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.router.errors import ApiError
from warmroute.router.store import Tally
from warmroute.router.tenants import Tenant, TenantSettings
from warmroute.router.tenants.allowance import Allowance


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now_s = [0.0]
    monkeypatch.setattr("warmroute.router.tenants.tenant.monotonic", lambda: now_s[0])
    return now_s


def limited(**limits):
    return Tenant(TenantSettings("a", **limits), None, lambda *_: None)


def wait_s(call, *arguments):
    with pytest.raises(ApiError) as caught:
        call(*arguments)
    assert caught.value.status == 429
    return caught.value.retry_after_s


def test_a_minutes_requests_may_come_at_once_and_refused_ones_cost_nothing(clock):
    tenant = limited(requests_per_minute=6)
    clock[0] += 3600
    for _ in range(6):
        tenant.admit()
    assert [wait_s(tenant.admit) for _ in range(3)] == [10] * 3
    clock[0] += 10
    tenant.admit()
    assert wait_s(tenant.admit) == 10


def test_cached_reads_are_free_and_all_other_tokens_count():
    tenant = limited(tokens_per_minute=60)
    tenant.settle("m", tenant.reserve(5000), Tally(read_tokens=5000))
    tenant.settle("m", tenant.reserve(5000), None)
    tenant.settle("m", tenant.reserve(0), Tally(9999, 40, 20, 9))
    assert wait_s(tenant.admit) == 10


def test_a_burst_is_stopped_before_any_of_it_has_finished():
    tenant = limited(tokens_per_minute=1200)
    for _ in range(3):
        tenant.admit()
    tenant.reserve(1000)
    tenant.reserve(1000)
    assert wait_s(tenant.reserve, 1000) == pytest.approx(801 / 20)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 1000), st.lists(st.tuples(st.floats(0, 100), st.integers(1, 2000))))
def test_spending_never_runs_more_than_one_request_ahead_of_the_rate(per_minute, arrivals):
    allowance, now_s, spent = Allowance(per_minute), 0.0, 0
    for gap_s, amount in arrivals:
        now_s += gap_s
        # As a client does that obeys Retry-After.
        now_s += allowance.wait_s(now_s) + 1e-6
        assert allowance.wait_s(now_s) == 0
        assert spent < per_minute * (1 + now_s / 60)
        allowance.spend(amount, now_s)
        spent += amount
