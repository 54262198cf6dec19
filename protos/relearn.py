"""How a router asks an uncertain worker's engine to report the blocks that a request hits."""

from typing import Any, Final

# vLLM copies a request's session id into the stores that it causes. The agent counts a marked
# store as "at least one copy", since it may repeat a block that is already there.
RELEARN_SESSION: Final = "warmroute-relearn"
RELEARN_FIELDS: Final[dict[str, Any]] = {
    "session_id": RELEARN_SESSION,
    "vllm_xargs": {"kv_cache_report_mode": "full"},
}
