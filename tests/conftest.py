"""Fixtures for every test: the targets that kernels run on, the size of the thread pool and a tiny model."""

import os

import pytest
from hypothesis import HealthCheck, settings
from support.gpu import HAS_GPU, use_triton
from support.targets import TESTED_TARGETS
from support.tiny_model import save_tiny_model

from octavo.cpu.runtime import cores, pool
from octavo.cpu.simd import host

settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile("quick")


# Left out by --quick, as they start processes, fuzz, run a real model or drive another compiler.
_SLOW = (
    *("tests/distributed", "tests/gpu", "tests/robustness", "tests/test_tracing.py", "tests/engine/test_real_model.py"),
    *("tests/cpu/simd/test_targets.py", "tests/cpu/runtime/test_compile_cache.py", "tests/compat/test_tvm.py"),
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="use only the fastest target, and skip the slow tests")


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        case = item.callspec.params.get("kernels", "native") if hasattr(item, "callspec") else "native"
        return (case == "native" or case is TESTED_TARGETS[0]) and not item.nodeid.startswith(_SLOW)

    if config.getoption("quick"):
        items[:] = filter(is_quick, items)


def pytest_configure(config):
    """Keep compiled kernels in pytest's cache, apart from the user's."""
    os.environ["OCTAVO_CACHE_DIR"] = str(config.cache.mkdir("kernels"))


def pytest_generate_tests(metafunc):
    """Run a test that takes `target` on each CPU target.

    The marker `gpu` runs a test on Triton instead, and `every_device` runs it on Triton too. `-m gpu` selects them.
    """
    cases = TESTED_TARGETS if "target" in metafunc.fixturenames else ["native"]
    shared = metafunc.definition.get_closest_marker("every_device")
    if metafunc.definition.get_closest_marker("gpu"):
        cases = ["triton"]
    elif shared and (HAS_GPU or shared.kwargs.get("interpreted", True)):
        cases = [*cases, pytest.param("triton", marks=pytest.mark.gpu)]
    if cases != ["native"]:
        metafunc.parametrize("kernels", cases, indirect=True, ids=lambda case: getattr(case, "name", case))


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """Make the test use its case's kernels: those of a CPU target, "triton", or "native" for this CPU's best."""
    case = getattr(request, "param", "native")
    if case == "triton":
        yield from use_triton(monkeypatch)
    else:
        if case != "native":
            monkeypatch.setattr(host, "active_target", lambda: case)
        yield case


@pytest.fixture
def target(kernels):
    return kernels


@pytest.fixture
def use_threads(monkeypatch):
    """A function that gives the test a new thread pool of this size."""

    def start_afresh():
        cores.thread_count.cache_clear()
        pool._pools.clear()

    def use(count):
        monkeypatch.setenv("OCTAVO_THREADS", str(count))
        start_afresh()

    yield use
    start_afresh()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
