import json
from random import Random

import pytest

from tests.support.request_logs import (
    MODELS,
    at_the_end,
    explained,
    in_system,
    log,
    prose,
    remembered,
    retrieved,
    shortened_replies,
    shuffled_keys,
    shuffled_tools,
    window,
)
from warmroute.router.explain import replay

LONG = {"conversations": 4, "turns": 10}
BRIEF = {"conversations": 20, "turns": 2}
ONE_SHOT = {"conversations": 30, "turns": 1}


def causes(report):
    return [finding.cause for finding in report.findings]


def clock(form):
    return in_system(lambda call: f"{call.now:{form}}\n")


def in_tool(call):
    call.tools[1]["description"] += f" Data as of {call.now:%Y-%m-%d %H:%M:%S}."


def aged(call):
    for at, text in enumerate(call.messages):
        call.messages[at] = f"({len(call.messages) - at} minutes ago) {text[:100]}"


def restamped(call):
    call.messages[0] = f"[{call.now:%H:%M:%S}] {call.messages[0]}"


def state_as_json(call):
    items = [(f"setting_{n}", n) for n in range(6)]
    call.random.shuffle(items)
    return json.dumps(dict(items)) + "\n"


def memory_block(call):
    call.system.insert(0, f"What you remember of the user: {prose(call.random, 2)}")


def summarized(call):
    if len(call.messages) > 5:
        call.messages[:-4] = [f"So far: {prose(call.random, 3)}"]


def cleared(call):
    for at in range(2, len(call.messages) - 4):
        call.messages[at] = "[cleared]"


def switching(call):
    call.model += "-mini" * (call.turn % 3)


def alternating(call):
    call.model += "-mini" * (call.turn % 2)


def switching_once(call):
    call.model += f"-v{call.conversation}" * (call.turn > 4)


def fewer_tools(call):
    del call.tools[call.random.randrange(4)]


PLANTS = {
    "iso": ("timestamp", in_system(lambda call: f"Now: {call.now.isoformat()}\n"), {}),
    "words": ("timestamp", clock("Today is %A, %B %d, %Y at %I:%M %p."), {"gap_s": 61}),
    "us": ("timestamp", clock("%m/%d/%Y %H:%M:%S"), ONE_SHOT),
    "ctime": ("timestamp", clock("%c"), {}),
    "compact": ("timestamp", clock("run at %Y%m%dT%H%M%SZ"), {}),
    "epoch": ("timestamp", in_system(lambda call: f"t={call.time_s * 1000} ", 0.3), {}),
    "clock last": ("timestamp", in_system(lambda call: f"\n{call.now:%X}", 1), LONG),
    "clock in tool": ("timestamp", in_tool, {}),
    "clock in history": ("timestamp", restamped, LONG),
    "ages in history": ("timestamp", aged, {"conversations": 2, "turns": 40}),
    "uuid": ("id", in_system(lambda call: f"{call.new_uuid()}\n"), {}),
    "upper uuid": ("id", in_system(lambda c: f"<id>{str(c.new_uuid()).upper()}</id>"), ONE_SHOT),
    "hex": ("id", in_system(lambda call: f"trace {call.new_uuid().hex} ", 0.2), {}),
    "conversation": ("id", in_system(lambda c: f"conv_{c.own.getrandbits(48):x}\n"), BRIEF),
    "number": ("id", in_system(lambda call: f"Session ID: {call.conversation}\n"), BRIEF),
    "shuffled tools": ("tool_order", shuffled_tools, {}),
    "tools by process": ("tool_order", lambda call: call.own.shuffle(call.tools), BRIEF),
    "one-shot tools": ("tool_order", shuffled_tools, ONE_SHOT),
    "schema keys": ("key_order", shuffled_keys, {}),
    "state keys": ("key_order", in_system(state_as_json), {}),
    "tool set": ("tools_changed", fewer_tools, {}),
    "sources first": ("retrieval_or_memory", in_system(retrieved), ONE_SHOT),
    "sources last": ("retrieval_or_memory", in_system(retrieved, 1), LONG),
    "unlabelled": ("retrieval_or_memory", in_system(lambda c: prose(c.random, 9), 0.4), {}),
    "memory": ("retrieval_or_memory", in_system(remembered, 1), LONG),
    "memory block": ("retrieval_or_memory", memory_block, {}),
    "name": (
        "changing_text",
        in_system(lambda c: f"Help {'xyzw'[c.turn % 4] * c.conversation}.\n"),
        {},
    ),
    "window": ("rewritten_history", window, LONG),
    "shortened": ("rewritten_history", shortened_replies, LONG),
    "summarized": ("rewritten_history", summarized, LONG),
    "cleared": ("rewritten_history", cleared, LONG),
    "switching": ("model_switch", switching, LONG),
    "switching once": ("model_switch", switching_once, LONG),
}


@pytest.mark.parametrize("dialect", MODELS)
@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_cause_is_ranked_first(name, dialect):
    cause, plant, shape = PLANTS[name]
    report = explained(log(dialect, plant, **shape))
    assert causes(report)[:1] == [cause]
    assert set(causes(report)) <= {cause, "marker_after_change", "under_minimum"}
    assert report.findings[0].prefix_cache_hit_share > report.prefix_cache_hit_share + 0.02


def unmarked(call):
    call.marked, call.marks_last = (), False


def only_system_marked(call):
    call.marks_last = False


def only_question_marked(call):
    call.marked = ()


def marked_clock(call):
    call.system.append(f"It is {call.now}.")


@pytest.mark.parametrize(
    ("cause", "dialect", "plant", "shape"),
    [
        ("marker_missing", "anthropic", unmarked, {}),
        ("marker_missing", "anthropic", only_system_marked, LONG),
        ("marker_after_change", "anthropic", only_question_marked, ONE_SHOT),
        ("marker_after_change", "anthropic", marked_clock, ONE_SHOT),
        ("marker_after_change", "anthropic", in_system(retrieved, 1), ONE_SHOT),
        (
            "under_minimum",
            "anthropic",
            only_system_marked,
            ONE_SHOT | {"sentences": 16, "tools": 0},
        ),
        ("under_minimum", "chat", unmarked, ONE_SHOT | {"sentences": 48, "tools": 0}),
        ("under_minimum", "gemini", unmarked, ONE_SHOT | {"sentences": 96, "tools": 0}),
    ],
)
def test_a_providers_rule_is_named(cause, dialect, plant, shape):
    rows = log(dialect, plant, **shape)
    report = explained(rows)
    assert causes(report) == [cause]
    assert report.findings[0].hit_share > report.hit_share + 0.1
    assert causes(explained(rows, provider="self-hosted")) == []


def test_a_markers_fix_gives_what_the_marked_log_has():
    (finding,) = explained(log("anthropic", unmarked)).findings
    assert finding.hit_share == pytest.approx(explained(log("anthropic")).hit_share, abs=0.01)


def regenerated(rows):
    return [row for at, row in enumerate(rows) for _ in range(1 + (at % 3 == 0))]


def stock_phrases(call):
    """Conversations that differ only in their first message, or not even there."""
    for at in range(call.conversation % 2, len(call.messages)):
        call.messages[at] = prose(Random(at + 50 * (at % 4 == 2) * call.conversation), 5)


def edited_question(call):
    if call.turn == 4:
        call.messages[2:] = [call.messages[2] + " And one more thing."]


def behind_policy(call):
    call.system[0] += "\n\n" + prose(Random(99), 20)


CLEAN = {
    "conversations": lambda d: log(d, conversations=30),
    "one-shot": lambda d: log(d, **ONE_SHOT),
    "short one-shot": lambda d: log(d, **ONE_SHOT, sentences=1, tools=0, model="org/own"),
    "applications": lambda d: [row for n in range(4) for row in log(d, behind_policy, seed=n)],
    "two models": lambda d: log(d) + log(d, model=MODELS[d] + "-mini"),
    "constants": lambda d: log(d, in_system(lambda c: f"2026-01-31 {c.now:%Y} id: 8f14e45f\n")),
    "clock at the end": lambda d: log(
        d, at_the_end(lambda call: f"{call.now} {call.new_uuid()}"), **ONE_SHOT
    ),
    "regenerated": lambda d: regenerated(log(d)),
    "stock phrases": lambda d: log(d, stock_phrases),
    "edited": lambda d: log(d, edited_question),
    "slow": lambda d: log(d, gap_s=4000),
    "begun midway": lambda d: log(d, **LONG)[20:],
}


@pytest.mark.parametrize("dialect", MODELS)
@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_log_has_no_finding(name, dialect):
    assert causes(explained(CLEAN[name](dialect))) == []


def test_a_clock_that_history_drops_from_the_last_message_loses_nothing():
    assert causes(explained(log("chat", at_the_end(lambda call: str(call.now))))) == []


def test_causes_that_hide_each_other_are_all_found():
    header = in_system(lambda call: f"Time: {call.now}\nRequest: {call.new_uuid()}\n")
    plants = shuffled_tools, header, in_system(remembered, 1), window, unmarked
    report = explained(log("anthropic", *plants, **LONG))
    expected = {"tool_order", "timestamp", "id", "retrieval_or_memory", "rewritten_history"}
    assert set(causes(report)) == expected | {"marker_missing"}
    assert causes(report)[0] == "tool_order"
    assert max(finding.hit_share for finding in report.findings) < 0.2
    assert report.hit_share_with_all_fixes > 0.85


def test_one_small_application_among_clean_ones_is_found():
    rows = log("chat", conversations=200, turns=3) + log("chat", clock("%c"), seed=1, sentences=80)
    assert causes(explained(rows)) == ["timestamp"]


def test_a_finding_shows_the_text_and_its_lines():
    rows = log("chat", clock("Time: %H:%M:%S"), conversations=1, turns=2)
    report = explained(rows)
    shown = report.findings[0].example
    assert (shown.place, shown.request) == ("the system prompt", "log, line 2")
    assert (shown.same, shown.was[:2], shown.now[:2]) == ("Time: 14:13:2", "0\n", "7\n")
    assert report.first_difference == shown


def test_claude_codes_billing_line_is_no_cause():
    def billed(call):
        call.system.insert(0, f"x-anthropic-billing-header: cch={call.new_uuid().hex[:5]};")

    assert explained(log("anthropic", billed)).hit_share == explained(log("anthropic")).hit_share


def test_a_sample_of_the_misses_gives_the_same_figures(monkeypatch):
    rows = log("chat", clock("%c"), conversations=400, turns=3, sentences=80, gap_s=1)
    whole = explained(rows)
    monkeypatch.setattr(replay, "EXAMINED_IN_FULL", 200)
    (sampled,) = explained(rows).findings
    assert sampled.hit_share != whole.findings[0].hit_share
    assert sampled.hit_share == pytest.approx(whole.findings[0].hit_share, abs=0.02)


@pytest.mark.parametrize(
    ("cause", "fixed", "left"),
    [
        ("id", PLANTS["conversation"][1], shuffled_tools),
        ("tool_order", shuffled_tools, switching),
        ("rewritten_history", window, alternating),
        ("timestamp", clock("%c"), alternating),
    ],
)
def test_a_fix_alone_counts_the_older_requests_that_it_lets_match(cause, fixed, left):
    shape = {"conversations": 10, "turns": 8, "tools": 3}
    findings = explained(log("chat", fixed, left, **shape)).findings
    (predicted,) = (finding.hit_share for finding in findings if finding.cause == cause)
    assert predicted == pytest.approx(explained(log("chat", left, **shape)).hit_share, abs=0.03)
