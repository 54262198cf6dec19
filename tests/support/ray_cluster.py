"""A Ray cluster with a node on each of several hosts.

`ray start` would send a usage report, so nodes start from Python, as this module's main.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.up import wait_until

_PORT = 6379


class RayCluster:
    def __init__(self, head, folder, **variables):
        self.head = head
        self._folder = folder
        (folder / "state").mkdir()
        self._environment = os.environ | variables
        self._environment |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "HF_HUB_OFFLINE": "1",
            # The three that docs/operations.md asks for.
            "RAY_gcs_storage": "rocksdb",
            "RAY_gcs_storage_path": str(folder / "state"),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "86400",
        }

    def start(self, host, **resources):
        """Starts the head, which has no CPUs, or another node."""
        options = {"node_ip_address": host.address, "resources": {"TPU": 0} | resources}
        if host is self.head:
            options |= {"num_cpus": 0, "gcs_server_port": _PORT, "temp_dir": str(self._folder)}
        else:
            options |= {"num_cpus": 1, "gcs_address": f"{self.head.address}:{_PORT}"}
        ready = self._folder / f"ready-{secrets.token_hex(4)}"
        node = host.popen(
            [sys.executable, "-m", __name__, json.dumps(options), ready],
            cwd=Path(__file__).parents[2],
            env=self._environment,
        )
        wait_until(lambda: ready.exists() or node.poll() is not None)
        assert ready.exists()

    def deploy(self, args):
        """Hands Serve's controller a config file, as `serve deploy` does through the dashboard."""
        sample = yaml.safe_load(
            (Path(__file__).parents[2] / "cluster/deploy/serve.yaml").read_text()
        )
        sample["applications"][0]["args"] = args
        # Each proxy is one more process to start.
        sample["proxy_location"] = "Disabled"
        (path := self._folder / "serve.yaml").write_text(yaml.safe_dump(sample))
        serve = Path(sys.executable).with_name("serve")
        address = f"--address={self.head.address}:{_PORT}"
        command = [*self.head.prefix, serve, "run", path, "--non-blocking", address]
        subprocess.run(command, env=self._environment, cwd=self._folder, check=True, timeout=300)

    def logs(self):
        paths = sorted(self._folder.glob("session_2*/logs/worker-*.err"))
        return "\n".join(path.read_text()[-3000:] for path in paths)


def _run_node(options, ready):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from warmroute.cluster.ray_internals import leave_out_ray_services

    leave_out_ray_services()
    parameters = RayParams(object_store_memory=80 << 20, include_dashboard=False, **options)
    Node(parameters, head="gcs_address" not in options, spawn_reaper=False)
    Path(ready).touch()
    signal.pause()


if __name__ == "__main__":
    _run_node(json.loads(sys.argv[1]), sys.argv[2])
