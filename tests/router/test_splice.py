"""The seam between a stream that broke off and its sequel."""

import json

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from warmroute.router.dialects import Usage
from warmroute.router.resume.sequel import Asked, Sequel
from warmroute.router.resume.splice import Splice
from warmroute.router.resume.transcript import Transcript
from warmroute.workers.engine.wire import event

TEXTS = st.text("ab 日", min_size=1, max_size=5)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(TEXTS, st.integers(0, 4), st.lists(TEXTS), st.lists(TEXTS, max_size=2), st.integers(1, 4))
def test_the_text_runs_on_to_the_first_stop_string_however_it_is_cut(
    before, overlap_chars, pieces, stops, chunk_chars
):
    after, overlap = "".join(pieces), before[len(before) - min(overlap_chars, len(before)) :]
    # An engine would have stopped by itself at these.
    assume(not any(stop in before or stop in overlap + after for stop in stops))
    said = Transcript()
    said.text = before
    asked = Asked(stop=stops, include_stop_str_in_output=True)
    splice = Splice(said, Sequel(asked, None, None, 1, overlap), False, Usage(9, 0, 0))
    written = overlap + after
    choices = [
        {"text": written[at : at + chunk_chars]} for at in range(0, len(written), chunk_chars)
    ]
    choices.append({"text": "", "finish_reason": "length"})
    data = b"".join(splice.feed(event({"choices": [choice]})) for choice in choices)

    chunks = [json.loads(each[6:]) for each in data.split(b"\n\n") if each.startswith(b"data: {")]
    heard = [choice for chunk in chunks for choice in chunk["choices"]]
    whole = before + after
    ends = [whole.index(stop) + len(stop) for stop in stops if stop in whole]
    assert before + "".join(each["text"] for each in heard) == whole[: min(ends, default=None)]
    assert heard[-1]["finish_reason"] == ("stop" if ends else "length")
