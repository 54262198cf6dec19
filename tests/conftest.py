import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def vllm_engines():
    """Two weightless vLLM engines with small caches. Tests share them, so they are seldom cold."""
    # Imported here so that tests with no use for vLLM run where it is not installed.
    from tests.support.vllm import TOOL_ARGUMENTS, trl_template, weightless_fleet

    with weightless_fleet(
        2,
        chat_template=trl_template("qwen3"),
        extra_arguments=(*TOOL_ARGUMENTS, "--enable-lora"),
    ) as engines:
        yield engines
