"""The base install, from a wheel, in a folder of the user's own and a network with no way out."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.builtin import tokenizer
from tests.support.up import log_folder, printed_curl, survivors, wait_until
from warmroute.benchmarks.local_fleet import local_fleet

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
OWN_NETWORK = (
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up; exec "$@"',
    "",
)
# -D leaves the command in the process that was started, so that the test can kill it.
TRACE = ("strace", "-D", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-e", "signal=none")


@pytest.fixture(scope="module")
def warmroute(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    # A build writes beside its source.
    source = shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info")
    )
    subprocess.run([UV, "build", "--wheel", "--out-dir", folder, source], check=True)
    subprocess.run([UV, "venv", "--python", sys.executable, folder / "venv"], check=True)
    # Without our pins, which users do not have.
    install = [UV, "pip", "install", "--python", folder / "venv"]
    subprocess.run([*install, *folder.glob("*.whl")], check=True)
    return folder / "venv/bin/warmroute"


@pytest.fixture
def own_folder(tmp_path):
    for name in ("router", "workers", "cluster", "protos", "warmroute", "ray", "random"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported the user\\'s {name}')")
    return tmp_path


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_a_missing_engine_is_told_how_to_install(warmroute, own_folder, engine):
    command = [warmroute, "up", "--engine", engine]
    result = subprocess.run(command, cwd=own_folder, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(rf"warmroute\[{engine}\] @ file://.*\.whl", result.stderr)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_it_serves_contacts_nothing_and_leaves_nothing_even_when_killed(warmroute, own_folder):
    if subprocess.run([*OWN_NETWORK, "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    tokenizer()  # The one download.
    calls = own_folder / "calls"
    with local_fleet(
        *("--engine", "sim", "--workers", "1"),
        command=[*OWN_NETWORK, *TRACE, "-o", calls, warmroute],
        cwd=own_folder,
        env={key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"},
    ) as fleet:
        inside = ["nsenter", f"--target={fleet.process.pid}", "--net", "--user"]
        curl = [*inside, "--preserve-credentials", "sh", "-c", printed_curl(fleet.output())]
        assert b"simulated" in subprocess.check_output(curl)
        processes = fleet.processes()
        fleet.process.kill()
        wait_until(lambda: not survivors(processes))
        assert not log_folder(fleet.output()).parent.exists()
    trace = calls.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', trace))
    assert addresses - {"::1"} == {"127.0.0.1"}
    assert "htons(53)" not in trace
