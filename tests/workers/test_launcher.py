import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

from tests.support.vllm import weightless_settings
from tests.support.watching import eventually
from warmroute.workers.errors import EngineError
from warmroute.workers.launcher import VllmSettings, run_vllm

# Stands in for `vllm serve` where only its processes matter: it and its child ignore SIGTERM.
STUBBORN_SERVER = """
import http.server, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    time.sleep(120)
    sys.exit()
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Healthy).serve_forever()
"""
OWNER = """
import asyncio, sys
from warmroute.workers.launcher import VllmSettings, run_vllm
async def main():
    async with run_vllm(VllmSettings("m", environment={"PYTHONPATH": sys.argv[1]})) as engine:
        print(engine.pid, flush=True)
        await asyncio.sleep(120)
asyncio.run(main())
"""


def install_stand_in(folder, source):
    main = folder / "vllm/entrypoints/cli/main.py"
    main.parent.mkdir(parents=True)
    (folder / "vllm/__init__.py").touch()
    main.write_text(source)
    return VllmSettings("m", environment={"PYTHONPATH": str(folder)})


def group_members(leader):
    members = []
    for process in psutil.process_iter(["status"]):
        try:
            if os.getpgid(process.pid) == leader and process.info["status"] != "zombie":
                members.append(process)
        except ProcessLookupError:
            continue
    return members


def socket_folder(pid):
    arguments = " ".join(psutil.Process(pid).cmdline())
    return Path(arguments.partition("ipc://")[2].partition('"')[0]).parent


async def test_vllm_serves_its_settings_in_private_and_its_death_is_reported(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = weightless_settings(
        served_names=["first", "second"],
        adapters={"poet": str(tmp_path)},
        chat_template="{{ messages[0].content }}",
        context_tokens=512,
    )
    async with run_vllm(settings) as engine, aiohttp.ClientSession(engine.url) as session:
        async with session.get("/v1/models") as reply:
            cards = [(card["id"], card["max_model_len"]) for card in (await reply.json())["data"]]
        assert cards == [("first", 512), ("second", 512), ("poet", None)]

        outcomes = []
        for content in ("confidential", "confidential " * 600, [{"confidential": 1}]):
            body = {"model": "poet", "messages": [{"role": "user", "content": content}]}
            async with session.post("/v1/chat/completions", json=body | {"max_tokens": 1}) as reply:
                outcomes.append((reply.status, (await reply.json()).get("usage", {})))
        assert [status for status, _ in outcomes] == [200, 400, 400]
        assert outcomes[0][1]["prompt_tokens"] < 4

        folder, members = socket_folder(engine.pid), group_members(engine.pid)
        assert folder.stat().st_mode & 0o077 == 0
        connections = [c for process in members for c in process.net_connections("inet")]
        assert {c.laddr.ip for c in connections if c.status == "LISTEN"} == {"127.0.0.1"}

        os.kill(engine.pid, signal.SIGKILL)
        assert "status -9" in await engine.wait()
    await eventually(lambda: not group_members(engine.pid))
    assert not folder.exists()
    assert "Application startup complete" in caplog.text
    assert "confidential" not in caplog.text


@pytest.mark.parametrize("children_too", [False, True])
async def test_everything_dies_when_the_owner_is_killed(tmp_path, children_too):
    install_stand_in(tmp_path, STUBBORN_SERVER)
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, tmp_path, stdout=asyncio.subprocess.PIPE
    )
    pid = int(await owner.stdout.readline())
    folder = socket_folder(pid)
    assert folder.is_dir() and len(group_members(pid)) == 3
    # Ray kills a dead replica's direct children, which gives them no time to end theirs.
    children = psutil.Process(owner.pid).children() if children_too else []
    for process in (*children, owner):
        process.kill()
    await owner.wait()
    await eventually(lambda: not group_members(pid))
    assert not folder.exists()


async def test_cancelling_a_slow_start_ends_it(tmp_path):
    started = tmp_path / "pid"
    source = f"import os, time; os.symlink(str(os.getpid()), {str(started)!r}); time.sleep(120)"
    starting = asyncio.create_task(run_vllm(install_stand_in(tmp_path, source)).__aenter__())
    await eventually(started.is_symlink)
    starting.cancel()
    await asyncio.wait([starting])
    await eventually(lambda: not group_members(int(os.readlink(started))))


async def test_a_failed_start_reports_vllms_cause():
    with pytest.raises(EngineError, match=r"ValueError: .*KV cache") as raised:
        async with run_vllm(weightless_settings(capacity_blocks=2)):
            pass
    assert "KV cache" in str(raised.value).splitlines()[0]


async def test_a_failure_with_no_exception_is_told_by_its_last_words(tmp_path):
    settings = install_stand_in(tmp_path, "print('x' * 200_000); raise SystemExit('out of luck')")
    with pytest.raises(EngineError, match="out of luck") as raised:
        async with run_vllm(settings):
            pass
    assert len(str(raised.value)) < 10_000


async def test_an_exception_that_a_warning_quotes_is_not_the_cause(tmp_path):
    warning = "(APIServer pid=7) WARNING 01-04 02:57:20 [x.py:1] may cause `OSError: [Errno 24]`"
    settings = install_stand_in(tmp_path, f"print({warning!r}); raise ValueError('nine heads')")
    with pytest.raises(EngineError, match=r"status 1: ValueError: nine heads$"):
        async with run_vllm(settings):
            pass


def test_arguments_cannot_move_the_address():
    with pytest.raises(ValueError, match="--port"):
        VllmSettings("m", extra_arguments=["--port=1"])
