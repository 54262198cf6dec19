import multiprocessing

from warmroute.benchmarks import runner
from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.results import DEFAULT_SLO, Slo
from warmroute.benchmarks.scale import head
from warmroute.workers.engine.profile import Profile


def test_a_run_stops_once_it_cannot_pass(monkeypatch):
    judged = []

    class Unmeetable(Slo):
        def met(self, outcome, profile):
            judged.append(outcome)
            return False

    def run(slo):
        setup = runner.Setup(head(generate("no-reuse"), 100), 8, Profile(), slo, 300, seed=0)
        shared = runner._Shared(setup, multiprocessing.Value("q", 0), multiprocessing.Event())
        monkeypatch.setattr(runner, "_shared", shared, raising=False)
        return runner._run("least-loaded", 0.1, least_in_slo=0.9), shared.ended_requests.value

    # The progress bar gets to its end either way.
    assert run(Unmeetable()) == (None, 100)
    assert len(judged) == 11
    summary, ended = run(DEFAULT_SLO)
    assert (summary.requests, ended) == (100, 100)
