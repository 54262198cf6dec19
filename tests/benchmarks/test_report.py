import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from warmroute.benchmarks.findings import Findings
from warmroute.benchmarks.knee import Knee
from warmroute.benchmarks.policies import POLICIES
from warmroute.benchmarks.report import render_report
from warmroute.benchmarks.results import Summary, WorkerSummary
from warmroute.benchmarks.terminal import show_findings

MARKUP = '</script><b>x</b> & "y" [red]z[/red] %{x}'
SUMMARY = Summary(
    "floor", 0, 10, 0.5, 1, 1, 2, 3, 0.02, 0.9, 0, [WorkerSummary(MARKUP, 10, 9, 0, 1)]
)
SWEEP = Findings(
    workload=MARKUP,
    setting="Made up for a test",
    simulated=True,
    summaries=[
        replace(SUMMARY, policy=policy, speed=speed, ttft_mean_s=speed * rank)
        for speed in (1, 2)
        for rank, policy in enumerate(POLICIES, 1)
    ],
    floor=SUMMARY,
    notes=[MARKUP],
    peer_knee=Knee("smg", 2),
)
LIVE = Findings(
    MARKUP, MARKUP, False, [replace(SUMMARY, policy=MARKUP, speed=1, tpot_mean_s=None)], SUMMARY, []
)


@pytest.fixture
def visit(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))

        def visit(findings):
            (tmp_path / "report.html").write_text(render_report(findings), encoding="utf-8")
            page.goto((tmp_path / "report.html").as_uri())
            page.locator(".plot").last.locator(".point").first.wait_for()
            return page

        yield visit
    assert faults == []


def test_a_sweep_draws_every_policy(visit):
    page = visit(SWEEP)
    assert page.locator("h1").text_content() == f"{MARKUP}: simulated"
    assert page.locator(".plot:has(.point)").count() == 6 + 2 * 3
    assert page.locator(".plot").first.locator(".point").count() == 2 * len(POLICIES)
    ticks = page.locator(".plot").last.locator(".ytick").all()
    top_down = sorted(ticks, key=lambda tick: tick.bounding_box()["y"])
    assert [tick.text_content() for tick in top_down] == list(POLICIES)
    ratio = page.locator(".ratio").first.locator("th, td").all_text_contents()
    assert ratio[:3] == ["warmroute / round-robin", "1.00x", "0.50x"]


def test_names_stay_text_in_plots(visit):
    page = visit(LIVE)
    assert page.locator(".plot").last.locator(".ytick").text_content() == MARKUP
    assert page.locator("b").count() == 0


def test_names_stay_text_in_the_terminal(capsys):
    show_findings(replace(LIVE, workload=MARKUP + "\x1b[2J"))
    text = capsys.readouterr().out
    assert text.startswith(rf"{MARKUP}\x1b[2J: measured live")
    assert text.count(MARKUP) == 3
