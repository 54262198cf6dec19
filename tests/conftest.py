import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(tmp_path_factory):
    """Keeps every test, and every process that one starts, away from the user's store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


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
