"""The seam between ops and kernels. `backend_for` is the one place that chooses between the CPU and a GPU."""

from functools import cache
from typing import cast

from octavo.backends.cpu import CPU_BACKEND
from octavo.backends.interface import AnyBackend
from octavo.devices import CPU


@cache
def backend_for(device: str) -> AnyBackend:
    """The backend whose kernels serve arrays on `device`. Only a GPU or the interpreter imports torch and Triton.

    The casts forget which device's types the backend takes. That is sound because an op first checks that all its
    arrays are on `device`, and hands a backend only pages, batches and stores that the same backend has made.
    """
    if device == CPU:
        return cast(AnyBackend, CPU_BACKEND)
    from octavo.backends.gpu import GpuBackend

    return cast(AnyBackend, GpuBackend(device))
