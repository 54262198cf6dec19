"""What Serve calls the fleet's parts, and what it says of them."""

from typing import Any

APPLICATION = "warmroute"
WORKER_PREFIX = "worker-"


def _cause(traceback: str) -> str:
    _, is_ours, cause = traceback.strip().rpartition("EngineError: ")
    return cause if is_ours else cause.rpartition("\n")[2]


def start_failures(overview: Any) -> dict[str, str]:
    """By worker, the cause that its replica gave, without Serve's traceback around it."""
    return {
        name.removeprefix(WORKER_PREFIX): _cause(deployment.message)
        for name, deployment in overview.deployments.items()
        # After a new deploy the application's status is fresh at once, and its parts' only later.
        if overview.status == deployment.status == "DEPLOY_FAILED"
    }
