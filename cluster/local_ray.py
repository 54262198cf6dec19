"""A private Ray on this machine, which listens on loopback and contacts nothing."""

import logging
import os
import re
import secrets
import subprocess
import time
from pathlib import Path

import psutil

from warmroute.cluster import ray_internals
from warmroute.cluster.config import Config
from warmroute.cluster.errors import UserError
from warmroute.cluster.sealed import sealing_environment

# The least that Ray accepts. Nothing of ours passes through its object store.
_OBJECT_STORE_BYTES = 80 << 20
# A head that dies again this soon would not be helped by a third start.
_MIN_HEAD_LIFE_S = 5
# Ray polls and reports several times a second for an autoscaler, a dashboard and tasks, none of
# which are here. At their defaults these take a third of an idle fleet's CPU time.
_QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    # The largest part. Each step of starting or replacing a replica waits up to this long.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}


def ray_environment() -> dict[str, str]:
    """The environment for the process that calls `start_ray`. Ray reads it on import."""
    # The user's own settings are meant for another Ray.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    for key in {"HF_HOME", "HF_HUB_CACHE"} & environment.keys():
        environment[key] = os.path.abspath(os.path.expanduser(environment[key]))
    return environment | {
        **_QUIET,
        **sealing_environment(),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise Ray finds its own address by routing to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Loopback is open to the machine's other users.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # The router would be killed for memory that other programs use.
        "RAY_memory_monitor_refresh_ms": "0",
        # At Ray's 15, any busy program on the machine would hold up the router and the engines.
        "RAY_worker_niceness": "0",
        # A replica's code runs on its process's one event loop.
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        # The routers listen by themselves.
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
        # Otherwise every process ends a minute after the head does.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(7 * 86400),
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    }


def start_ray(config: Config, folder: Path) -> None:
    import ray
    from ray import serve

    ray_internals.leave_out_ray_services()
    # On disk, the head's state lets it be started again.
    (state := folder / "head").mkdir()
    os.environ |= {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(state)}
    ray.init(
        address="local",
        # Replicas reserve no CPU. Ray starts this many processes ahead, which they then take.
        num_cpus=min(
            1 + config.routers + sum(entry.workers + len(entry.attach) for entry in config.models),
            8,
        ),
        # Counting TPUs would ask a cloud's metadata server.
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder),
    )
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled")


class RayProcesses:
    """Watches the processes that `start_ray` has started."""

    def __init__(self) -> None:
        import ray

        children = psutil.Process().children()
        self._names = {child.pid: child.name() for child in children}
        (head,) = (child for child in children if child.name() == "gcs_server")
        port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
        self._head_command = [
            re.sub(r"^(--gcs_server_port=).*", rf"\g<1>{port}", word) for word in head.cmdline()
        ]
        self._head_environment = head.environ()
        self._restarted_s = -float("inf")

    def look(self) -> list[str]:
        """Starts the head again if it has died, and returns what to say. The replicas do not
        outlive any other of these processes, so that raises UserError."""
        news = []
        # This also buries the orphans that we adopt.
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            name = self._names.pop(pid, None)
            if name == "gcs_server" and time.monotonic() > self._restarted_s + _MIN_HEAD_LIFE_S:
                self._restarted_s = time.monotonic()
                self._head = subprocess.Popen(
                    self._head_command, env=self._head_environment, stdin=subprocess.DEVNULL
                )
                self._names[self._head.pid] = name
                news.append("Ray's head has died, and was started again. Requests are not affected")
            elif name == "gcs_server":
                news.append("Ray's head has died again. No process that dies now will be replaced")
            elif name:
                raise UserError(f"Ray's {name} process has died")
        return news
