"""The judgment of workers, in virtual time."""

import pytest

from warmroute.protos.heartbeat_pb2 import Load, WorkerInfo
from warmroute.router.core.health import Health
from warmroute.router.core.job import Job
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

TOKEN_S, TICK_S = 1e-4, 0.5


class Ward:
    def __init__(self, *paces):
        """Each worker's usual time, as a multiple of TOKEN_S."""
        self.rates, self.now_s, self.views = Rates(), 0.0, {}
        for name, pace in zip("abcd", paces, strict=False):
            view = self.views[name] = WorkerView(self.rates, 0.0)
            view.info, view.usable = WorkerInfo(name=name), True
            view.pace.token_s, view.pace.evidence = pace * TOKEN_S, 1
        self.health = Health(self.views, self.rates)
        # How many times its usual time each takes now. None for never.
        self.slowdowns = dict.fromkeys(self.views, 1)
        self.probes, self.probed = [], []
        self.run(TICK_S)
        for name in list(self.views) * 10:
            self.serve(name)

    def ticket(self, avoid=""):
        job = Job(1000, {}, 0, avoid=frozenset(avoid))
        return Ticket(job, self.now_s, work=1000, sent_s=self.now_s)

    def took_s(self, name, work):
        return work * self.views[name].token_s * self.slowdowns[name]

    def serve(self, name, avoid=""):
        ticket = self.ticket(avoid)
        self.now_s = ticket.prefilled_s = self.now_s + self.took_s(name, 1500)
        self.health.answered(ticket, self.views[name], self.now_s)

    def hang(self, name):
        self.slowdowns[name] = None
        self.views[name].running[self.ticket()] = None

    def run(self, seconds):
        for _ in range(int(seconds / TICK_S)):
            for name, wait_s in self.health.review(self.now_s):
                took_s = self.slowdowns[name] and self.took_s(name, 4000)
                answers = bool(took_s and took_s < wait_s)
                self.probes.append((self.now_s + (took_s if answers else wait_s), name, answers))
                self.probed.append(name)
            self.now_s += TICK_S
            for probe in [each for each in self.probes if each[0] <= self.now_s]:
                self.probes.remove(probe)
                self.health.probed(probe[1], probe[2], probe[0])
        return self.health.ejected


def test_a_hung_worker_is_ejected_until_it_answers():
    ward = Ward(1, 1)
    ward.hang("a")
    assert ward.run(3) == {}
    assert ward.run(7) == ward.run(1000) == {"a": "hung"}
    ward.slowdowns["a"] = 1
    assert ward.run(7) == {}


def test_an_idle_worker_gets_no_probe_and_a_long_reply_few():
    ward = Ward(1, 1)
    ward.views["a"].running[ward.ticket()] = None
    for step in range(100):
        ward.views["a"].load = Load(running=1, kv_usage=step / 100)
        assert ward.run(1) == {}
    assert set(ward.probed) == {"a"} and len(ward.probed) < 20


@pytest.mark.parametrize(("kv_usage", "ejected"), [(0.5, {"a": "slow"}), (0.95, {})])
def test_replies_that_crawl_eject_a_worker_unless_it_is_full(kv_usage, ejected):
    ward = Ward(1, 1, 1)
    ward.views["a"].running[ward.ticket()] = None
    ward.slowdowns["a"] = 30
    for step in range(40):
        ward.views["a"].load = Load(running=1, kv_usage=kv_usage + step / 1000)
        ward.run(1)
    assert ward.health.ejected == ejected


def test_a_long_prefill_is_given_its_time():
    ward = Ward(1, 1)
    ward.hang("a")
    ward.views["a"].backlog_work = 60 / TOKEN_S
    assert ward.run(200) == {}


def test_a_job_that_waits_for_something_else_does_not_eject_its_worker():
    ward = Ward(1, 1)
    ward.views["a"].running[ward.ticket()] = None
    assert ward.run(100) == {}
    assert set(ward.probed) == {"a"}


def test_the_last_worker_is_never_ejected():
    ward = Ward(1, 1, 1)
    for name in "abc":
        ward.hang(name)
    ejected = ward.run(100)
    assert len(ejected) == 2
    ward.views[(set("abc") - ejected.keys()).pop()].usable = False
    assert ward.run(TICK_S) == {}


def test_a_worker_whose_jobs_succeed_elsewhere_rests_longer_each_time():
    ward, rests_s = Ward(1, 1), []
    for _ in range(4):
        for _ in range(3):
            ward.serve("b", avoid="a")
        assert ward.run(TICK_S) == {"a": "failing"}
        ejected_s = ward.now_s
        while ward.run(TICK_S):
            pass
        rests_s.append(ward.now_s - ejected_s)
    assert rests_s == pytest.approx([1, 2, 4, 8], abs=TICK_S)


def test_failures_between_successes_eject_nobody():
    ward = Ward(1, 1)
    for _ in range(20):
        ward.serve("b", avoid="a")
        ward.serve("a")
        assert ward.run(TICK_S) == {}


def slow_down(ward, names, times):
    ward.slowdowns |= dict.fromkeys(names, times)
    for name in list(ward.views) * 5:
        ward.serve(name)
    return ward.run(20)


def test_a_slow_worker_is_ejected_until_it_has_its_pace_again():
    ward = Ward(1, 1, 1)
    assert slow_down(ward, "a", 10) == ward.run(100) == {"a": "slow"}
    ward.slowdowns["a"] = 1
    assert ward.run(10) == {}


def test_a_worker_that_stays_slow_comes_back_with_a_new_pace():
    ward = Ward(1, 1, 1)
    assert slow_down(ward, "a", 10)
    assert ward.run(700) == {}


@pytest.mark.parametrize(
    ("paces", "names", "times"),
    [((1, 1, 30), "", 1), ((1, 1, 1), "abc", 10), ((1, 1, 1), "a", 3)],
    ids=["unequal", "all slow", "a little slow"],
)
def test_these_are_no_faults(paces, names, times):
    assert slow_down(Ward(*paces), names, times) == {}
