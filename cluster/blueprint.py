"""All that a fleet's Serve applications are built from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmroute.cluster.config import Config
from warmroute.cluster.sealed import Sealed

# How long a replica that is being stopped may take over its drain, before Serve kills it.
_MAX_DRAIN_S = 1800


@dataclass(frozen=True)
class Blueprint(Sealed):
    config: Config
    chat_templates: Mapping[str, str]
    # Set by `warmroute up`, whose Ray is one machine's. On a cluster, Ray keeps the logs.
    log_folder: Path | None = None

    @property
    def is_local(self) -> bool:
        return self.log_folder is not None

    def deployment_options(self, **actor_options: Any) -> dict[str, Any]:
        if self.is_local:
            # With no runtime_env of its own, a replica could not take a process started ahead.
            actor_options |= {"num_cpus": 0, "runtime_env": {}}
        else:
            # Enough to keep it off a head that has no CPUs, and so alive when the head is not.
            actor_options |= {"num_cpus": 0.1}
        return {
            "ray_actor_options": actor_options,
            "logging_config": {"enable_access_log": False},
            # This counts for the first start only. Later replacements are tried without end.
            "max_constructor_retry_count": 1 if self.is_local else 5,
            # Serve learns that a replica has died only when it checks.
            "health_check_period_s": 1,
            "graceful_shutdown_timeout_s": _MAX_DRAIN_S,
            # Serve would otherwise begin by waiting 2 s for requests that never come its way.
            "graceful_shutdown_wait_loop_s": 0,
        }
