"""How many threads to run."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_THREADS = 1024


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in CPUs, that this process's cgroups or their ancestors set."""
    quota = math.inf
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controllers / ancestor
                with suppress(OSError):
                    allowed, period = " ".join((folder / name).read_text() for name in files).split()
                    if allowed not in ("max", "-1"):
                        quota = min(quota, int(allowed) / int(period))
    return quota


def _visible_cpus(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = min(_visible_cpus(0), cpu_quota(root), MAX_THREADS)
    if under_torchrun():
        # The share is of the launcher's CPUs, as a rank that is bound to one socket has had its share already.
        shared = min(_visible_cpus(os.getppid()), cpu_quota(root))
        cpus = min(cpus, max(shared // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    return math.ceil(cpus)


@cache
def thread_count() -> int:
    setting = os.environ.get("OCTAVO_THREADS", "").strip()
    if not setting:
        return usable_cpus()
    if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
        raise ValueError(f"OCTAVO_THREADS must be a whole number from 1 to {MAX_THREADS}, not {setting!r}")
    return int(setting)


os.register_at_fork(after_in_child=thread_count.cache_clear)  # a child is often given CPUs of its own
