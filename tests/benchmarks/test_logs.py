import pytest

from warmroute.benchmarks.logs import ASSUMED_OUTPUT_TOKENS, LogReader

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
GEMINI = {"contents": [{"parts": [{"text": "Hi"}]}]}


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        (CHAT | {"max_tokens": 7}, 7),
        (CHAT | {"max_tokens": 9, "max_completion_tokens": 7}, 7),
        ({"input": "Hi", "max_output_tokens": 7}, 7),
        (GEMINI | {"generationConfig": {"maxOutputTokens": 7}}, 7),
        (GEMINI | {"generation_config": {"max_output_tokens": 7}}, 7),
        (GEMINI | {"generationConfig": None}, ASSUMED_OUTPUT_TOKENS),
    ],
)
def test_without_usage_the_output_is_as_long_as_any_api_limits_it(body, tokens):
    reader = LogReader(None, None)
    reader.take(body)
    assert [request.output_tokens for request in reader.requests] == [tokens]
