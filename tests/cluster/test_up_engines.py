"""`warmroute up` over the engines that run a model."""

import os
import signal
from pathlib import Path

from tests.support.builtin import MODEL
from tests.support.up import (
    ask,
    assert_listen_on_loopback,
    assert_stops_cleanly,
    run_printed_curl,
    survivors,
    wait_until,
    workers,
)
from tests.support.vllm import weightless_settings
from warmroute.benchmarks.local_fleet import listener, local_fleet

EIGHT_GPUS = Path(__file__).parents[1] / "support/eight_gpus"
ON_GPUS = """
models:
  - tensor_parallel: 3
    cache_tokens: 2048
    context_tokens: 1024
    chat_template: plain.jinja
    vllm_args: --enforce-eager
"""


def assert_a_prefix_is_reused(fleet):
    text = "A long prefix. " * 60
    assert ask(fleet.url, MODEL, text)[1] <= 16
    wait_until(lambda: sum(w["resident_blocks"] for w in workers(fleet).values()) > 14)
    headers, cached = ask(fleet.url, MODEL, text + "And more.")
    assert int(headers["x-warmroute-predicted-cached-tokens"]) == cached >= 224


def test_with_no_gpu_a_real_model_answers_the_printed_curl_line():
    with local_fleet("--workers", "1", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as fleet:
        assert "1 torch worker" in fleet.output()
        reply = run_printed_curl(fleet)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert_a_prefix_is_reused(fleet)
        assert_stops_cleanly(fleet, signal.SIGHUP)


def test_with_gpus_vllm_takes_its_own_from_ray_and_comes_back_when_killed(tmp_path):
    (tmp_path / "fleet.yaml").write_text(ON_GPUS)
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    machine = {"PYTHONPATH": str(EIGHT_GPUS), "CUDA_VISIBLE_DEVICES": "0,2,3,5"}
    environment = os.environ | weightless_settings().environment | machine
    with local_fleet("fleet.yaml", cwd=tmp_path, env=environment) as fleet:
        ((name, worker),) = workers(fleet).items()
        assert (worker["block_size"], worker["capacity_blocks"]) == (16, 128)
        engine = listener(worker["url"])
        gpus = set(engine.environ()["CUDA_VISIBLE_DEVICES"].split(","))
        assert len(gpus) == 3 and gpus < {"0", "2", "3", "5"}
        assert "--tensor-parallel-size 3" in " ".join(engine.cmdline())
        assert_listen_on_loopback(fleet.processes())
        assert_a_prefix_is_reused(fleet)

        processes = engine.children(recursive=True)
        engine.kill()
        fleet.wait_for_output(f"{name}: vLLM exited with status -9")
        wait_until(lambda: not survivors(processes))
        wait_until(lambda: workers(fleet).get(name, worker)["url"] != worker["url"], 400)
        assert_a_prefix_is_reused(fleet)
        assert_stops_cleanly(fleet, signal.SIGTERM)
