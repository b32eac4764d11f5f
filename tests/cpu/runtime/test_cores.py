"""The pool's size follows cgroup quotas, torchrun and OCTAVO_THREADS."""

import os

import pytest

from octavo.cpu.runtime import cores

VERSION_1 = {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/job\n", {"pod/cpu.max": "400000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 4),
        ("5:memory:/job\n4:cpu,cpuacct:/job\n", VERSION_1, 3),
        ("0::/\n", {}, 16),
    ],
)
def test_threads_obey_a_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cpus(tmp_path) == expected


@pytest.mark.parametrize(("own", "ranks", "expected"), [(16, 2, 8), (16, 3, 5), (16, 32, 1), (8, 2, 8), (2, 2, 2)])
def test_torchruns_ranks_split_its_cpus(tmp_path, monkeypatch, own, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16 if process else own), raising=False)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert cores.usable_cpus(tmp_path) == expected


def test_the_setting_overrides_the_machine(use_threads):
    use_threads(7)
    assert cores.thread_count() == 7


@pytest.mark.parametrize("setting", ["0", "-1", "two", "2.5", "100000"])
def test_a_bad_setting_is_named(use_threads, setting):
    use_threads(setting)
    with pytest.raises(ValueError, match="OCTAVO_THREADS"):
        cores.thread_count()
