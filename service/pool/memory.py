"""Gives the memory of closed sessions back to the system."""

import ctypes
import threading

_DELAY_SECONDS = 0.1

# glibc keeps freed memory for reuse, in each thread's own arena. Other C libraries have no such call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_scheduled = threading.Lock()


def release_memory_soon() -> None:
    """For finalizers, which run just before their object's memory is freed."""
    if _malloc_trim is not None and _scheduled.acquire(blocking=False):
        timer = threading.Timer(_DELAY_SECONDS, _release, [_malloc_trim])
        timer.daemon = True
        timer.start()


def _release(trim: "ctypes._NamedFuncPointer") -> None:
    _scheduled.release()
    trim(0)
