"""Settings of the interpreter and the allocator, for a process that does little but route."""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_FREE_BYTES = 64 << 20
_LARGEST_REUSED_BYTES = 16 << 20
# A full collection stalls every stream while it walks the digests. At Python's default of 10 there
# is one every few hundred long prompts.
_MINOR_COLLECTIONS_PER_FULL = 200
# The event loop waits this long for the GIL after each system call, while a thread reads a prompt.
_SWITCH_INTERVAL_S = 0.0002


def tune_process() -> None:
    """Call once the router has started."""
    if platform.libc_ver()[0] == "glibc":
        # By default each copy of a long body goes back to the kernel when it is freed, and faulting
        # in the next one costs more than all the work done on it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
    gc.set_threshold(*gc.get_threshold()[:2], _MINOR_COLLECTIONS_PER_FULL)
    # Modules live for ever, so no collection need look at them.
    gc.freeze()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
