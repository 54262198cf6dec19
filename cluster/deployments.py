"""What Serve calls the fleet's parts, and what it says of them."""

from typing import Any

APPLICATION = "warmroute"


def worker_application(application: str, worker: str) -> str:
    return f"{application}-{worker}"


def start_failure(overview: Any) -> str | None:
    """The cause that an application's replica gave, without Serve's traceback around it."""
    for deployment in overview.deployments.values():
        # After a new deploy the application's status is fresh at once, and its parts' only later.
        if overview.status == deployment.status == "DEPLOY_FAILED":
            _, is_ours, cause = str(deployment.message).strip().rpartition("EngineError: ")
            return cause if is_ours else cause.rpartition("\n")[2]
    return None
