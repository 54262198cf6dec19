from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.builtin import tokenizer
from warmroute.workers.engine.text import TextStream

TEXT = st.text("ab é\n🙂語", max_size=20)


@settings(derandomize=True, deadline=None)
@given(TEXT.filter(bool), TEXT.map(lambda text: text[:3]))
def test_pieces_add_up_to_the_text_before_the_stop(text, stop):
    tokens = tokenizer().text_tokens(text)
    stream = TextStream(tokenizer().decode, [stop] if stop else [])
    sent = ""
    for position, token in enumerate(tokens, 1):
        sent += stream.feed([token], last=position == len(tokens))
        if stream.stopped_at:
            break
    assert sent == (text.partition(stop)[0] if stop else text)
