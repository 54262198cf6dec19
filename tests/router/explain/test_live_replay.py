"""The hit share that is predicted for a fix, against the fixed log's on a live fleet."""

import pytest

from tests.support.builtin import MODEL, tokenizer
from tests.support.fleet import run_fleet
from tests.support.request_logs import (
    at_the_end,
    explained,
    in_system,
    log,
    remembered,
    retrieved,
    shortened_replies,
    shuffled_keys,
    shuffled_tools,
    window,
)

SHAPE = {"model": MODEL, "conversations": 3, "turns": 7, "sentences": 80}
# The model's own template leaves tools out.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def moved(text, at=0.0):
    return [in_system(text, at)], [at_the_end(text)]


def clock(call):
    return f"Time: {call.now}\n"


def switching(call):
    call.model += "-small" * (call.turn % 2)


# The plants, and what is left of them once the fixes are made.
CASES = {
    "timestamp": moved(clock),
    "uuid": moved(lambda call: f"Request {call.new_uuid()}\n", 0.5),
    "retrieval": moved(retrieved, 0.5),
    "memory": moved(remembered, 1),
    "tool order": ([shuffled_tools], []),
    "key order": ([shuffled_keys], []),
    "window": ([window], []),
    "shortened": ([shortened_replies], []),
    "model": ([switching], []),
    "several": ([shuffled_tools, in_system(clock), window], [at_the_end(clock)]),
}


async def live_share(fleet, rows, salt):
    cached = prompt = 0
    for row in rows:
        served = await fleet.serve(**row["body"], max_tokens=1, extra_body={"cache_salt": salt})
        cached, prompt = cached + served.cached_tokens, prompt + served.prompt_tokens
    return cached / prompt


def count_tokens(text):
    return len(tokenizer().encoder.encode([text])[0])


async def test_a_fix_gives_the_hit_share_that_was_predicted():
    async with run_fleet(chat_templates={MODEL: TEMPLATE}) as fleet:
        for name in "ab":
            await fleet.add_worker(name, chat_template=TEMPLATE)
        for name, (plants, fixed) in CASES.items():
            rows = log("chat", *plants, **SHAPE)
            live = await live_share(fleet, log("chat", *fixed, **SHAPE), name)
            estimated = explained(rows).hit_share_with_all_fixes
            counted = explained(rows, count_tokens=count_tokens).hit_share_with_all_fixes
            print(f"{name:12} live {live:.1%}  estimated {estimated:.1%}  counted {counted:.1%}")
            assert (estimated, counted) == pytest.approx((live, live), abs=0.03), name

        # A fix alone, with another cause left in.
        report = explained(log("chat", in_system(clock), window, **SHAPE))
        live = await live_share(fleet, log("chat", window, at_the_end(clock), **SHAPE), "alone")
        print(f"{'one of two':12} live {live:.1%}  estimated {report.findings[0].hit_share:.1%}")
        assert report.findings[0].hit_share == pytest.approx(live, abs=0.03)
