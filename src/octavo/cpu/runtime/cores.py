"""Chooses the size of the thread pool from the CPU affinity, cgroup quotas and `OCTAVO_THREADS`."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_THREADS = 1024


def _own_quota(folder: Path, is_version_1: bool) -> float:
    """The limit, in CPUs, that one cgroup sets. It is infinite if the cgroup sets none."""
    try:
        if is_version_1:
            allowed = (folder / "cpu.cfs_quota_us").read_text().strip()
            period = (folder / "cpu.cfs_period_us").read_text().strip()
        else:
            allowed, period = (folder / "cpu.max").read_text().split()
    except OSError:
        return math.inf
    return math.inf if allowed in ("max", "-1") else int(allowed) / int(period)


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in CPUs, that this process's cgroups or their ancestors set."""
    quota = math.inf
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            is_version_1 = controllers != ""
            if is_version_1 and "cpu" not in controllers.split(","):
                continue
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                quota = min(quota, _own_quota(root / "sys/fs/cgroup" / controllers / ancestor, is_version_1))
    return quota


def _visible_cpus(process: int) -> int:
    """How many CPUs a process may be scheduled on. Process 0 is this one."""
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs this process can keep busy. The ranks that torchrun starts on one machine split its CPUs."""
    cpus = min(_visible_cpus(0), cpu_quota(root), MAX_THREADS)
    if under_torchrun():
        # Divide the launcher's CPUs and not this process's, as a rank that is bound to one socket has its share.
        shared = min(_visible_cpus(os.getppid()), cpu_quota(root))
        cpus = min(cpus, max(shared // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    return math.ceil(cpus)


@cache
def thread_count() -> int:
    """The size of the thread pool, counting the caller: `OCTAVO_THREADS`, or else the usable CPUs."""
    setting = os.environ.get("OCTAVO_THREADS", "").strip()
    if not setting:
        return usable_cpus()
    if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
        raise ValueError(f"OCTAVO_THREADS must be a whole number from 1 to {MAX_THREADS}, not {setting!r}")
    return int(setting)


os.register_at_fork(after_in_child=thread_count.cache_clear)  # a child is often given CPUs of its own
