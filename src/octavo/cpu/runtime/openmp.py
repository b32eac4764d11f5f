"""Borrowing PyTorch's OpenMP threads.

After a torch op those threads spin for milliseconds on the cores that the pool needs, which would halve its speed.
Giving them the work instead costs nothing.
"""

import ctypes
import os
import sys
import threading
from functools import cache
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_FLAGS_FIELD = 6  # in /proc/self/stat, counted from the field after the command's name


@cache
def _gomp_parallel() -> int:
    """The address of `GOMP_parallel` in the OpenMP library that torch has loaded, or 0 if it cannot be used."""
    try:
        _, _, fields = Path("/proc/self/stat").read_bytes().rpartition(b")")
        if int(fields.split()[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC:
            return 0  # libgomp would wait for ever for its parent's threads
        torch_library = ctypes.CDLL("libtorch_cpu.so", mode=os.RTLD_NOLOAD)
        return ctypes.cast(torch_library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


os.register_at_fork(after_in_child=_gomp_parallel.cache_clear)


def team(threads: int) -> tuple[int, int]:
    """The address of `GOMP_parallel` and the size of torch's team, or zeros if it cannot stand in for `threads`."""
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    # Only the main thread borrows the team, as OpenMP would start another team for each other thread that called it.
    if torch_threads and threading.current_thread() is threading.main_thread():
        size = torch_threads()
        if size >= threads:
            return _gomp_parallel(), size
    return 0, 0
