"""A private Ray on this machine, which listens on loopback and contacts nothing."""

import logging
import os
import secrets
from pathlib import Path

from warmroute.cluster import ray_internals
from warmroute.cluster.config import Config

# The least that Ray accepts. Nothing of ours passes through its object store.
_OBJECT_STORE_BYTES = 80 << 20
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


def ray_environment(config: Config) -> dict[str, str]:
    """The environment for the process that calls `start_ray`. Ray reads it on import."""
    # The user's own settings are meant for another Ray.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    for key in {"HF_HOME", "HF_HUB_CACHE"} & environment.keys():
        environment[key] = os.path.abspath(os.path.expanduser(environment[key]))
    return environment | {
        **_QUIET,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise Ray finds its own address by routing to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Loopback is open to the machine's other users.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # The router would be killed for memory that other programs use.
        "RAY_memory_monitor_refresh_ms": "0",
        # Clients reach the router's replica directly, and its code runs on the server's own loop.
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": f"{ray_internals.__name__}:leave_out_proxy",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(config.port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(config.port + 1),
        # A replaced router must take the same port at once.
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    }


def start_ray(config: Config, folder: Path) -> None:
    import ray
    from ray import serve

    ray_internals.leave_out_ray_services()
    ray.init(
        address="local",
        # Replicas reserve no CPU. Ray starts this many processes ahead, which they then take.
        num_cpus=min(2 + sum(entry.workers + len(entry.attach) for entry in config.models), 8),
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
    serve.start(proxy_location="Disabled", http_options={"host": config.host})
