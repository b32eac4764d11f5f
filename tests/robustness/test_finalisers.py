"""What the garbage collector, a signal or a limit may do in the midst of a call."""

import signal
import threading
from contextlib import closing

import pytest
from support.processes import output_of, python

import octavo
from octavo.cache.allocator import PageAllocator
from octavo.cpu.runtime.lock import LOCK, RUNNING


def closing_generator(llm):
    with llm.stream("Hello", 99) as stream, closing(llm.prefill("Hi")):
        yield from stream


@pytest.mark.parametrize("opened", [lambda llm: llm.stream("Hello", 99), closing_generator], ids=["reply", "generator"])
def test_a_stream_that_is_collected_inside_an_op_waits_for_no_lock(tiny_model, opened):
    """Another thread is in `cache.write`, where it holds one lock and waits for the op's."""
    llm, holding, dropped = octavo.LLM(tiny_model), threading.Event(), threading.Event()
    streams, in_time = [opened(llm)], []
    next(streams[0])

    def write():
        with LOCK:
            holding.set()
            in_time.append(dropped.wait(60))

    (writer := threading.Thread(target=write)).start()
    holding.wait()
    with RUNNING:
        streams.clear()
    dropped.set()
    writer.join()
    llm.forget()
    assert (in_time, llm.cache.nbytes) == ([True], 0)


def test_any_handler_waits_for_a_caches_bookkeeping(monkeypatch):
    cache, take, calls = octavo.KVCache(1, 1, 1, 256), PageAllocator.take, []

    def time_out(*_):
        calls.append(cache.length(sequence))
        raise TimeoutError

    monkeypatch.setattr(PageAllocator, "take", lambda self: signal.raise_signal(signal.SIGUSR1) or take(self))
    sequence, earlier = cache.new_sequence(), signal.signal(signal.SIGUSR1, time_out)
    with pytest.raises(TimeoutError):
        cache.extend([sequence], [200])
    assert (calls, signal.signal(signal.SIGUSR1, earlier)) == ([200], time_out)


def test_timeouts_leak_no_page_and_change_no_other_answer(tiny_model, tmp_path):
    program = """
        import random, signal, sys
        import octavo

        llm, path = octavo.LLM(sys.argv[1], capacity=2048), sys.argv[2]
        settings = {"temperature": 1.0, "seed": 0}
        expected, wrong = llm.generate("Hello", 12, **settings)[0].text, 0
        llm.prefill("Some notes").save(path)
        calls = [lambda: llm.generate([5] * 70, 3, n=2), lambda: llm.prefill("Hi"), lambda: llm.load(path)]

        def time_out(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_out)
        sys.unraisablehook = lambda _: None  # as when a signal lands in a finaliser
        for _ in range(600):
            other = llm.stream("Hello", 12, **settings)
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00005, 0.003))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    random.choice(calls)()
            except TimeoutError:
                pass
            wrong += "".join(other) != expected
        llm.forget()
        print(wrong, llm.cache.nbytes)
    """
    assert output_of(program, tiny_model, tmp_path / "state") == "0 0"


@pytest.mark.parametrize("module", ["numba.core.types", "llvmlite.binding.ffi"])
def test_ctrl_c_during_the_compilers_import_leaves_the_next_call_working(tmp_path, module):
    program = """
        import signal, sys
        import numpy as np
        import octavo

        def press_twice(event, details):
            if event == "import" and details[0] == sys.argv[1] and not pressed:
                pressed.append(True)
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)

        pressed, x = [], np.ones(3, np.float32)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(press_twice)
        try:
            octavo.add(x, x)
        except KeyboardInterrupt:
            print(octavo.add(x, x))
    """
    assert output_of(program, module, OCTAVO_CACHE_DIR=str(tmp_path)) == "[2. 2. 2.]"


def test_a_default_capacity_shrinks_to_fit_the_address_space(tiny_model):
    program = """
        import json, resource, shutil, sys, tempfile
        import torch, transformers
        import octavo
        from octavo.compat.transformers import patch

        folder = shutil.copytree(sys.argv[1], tempfile.mkdtemp(dir=sys.argv[1] + "/.."), dirs_exist_ok=True)
        config = json.load(open(folder + "/config.json")) | {"max_position_embeddings": 1 << 27}
        json.dump(config, open(folder + "/config.json", "w"))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (4 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        llm = octavo.LLM(folder)
        theirs = patch(model).generate(torch.tensor([[5, 6]]), max_new_tokens=3)[0, 2:].tolist()
        print(1 << 20 <= llm.cache.capacity < 1 << 27, llm.generate([5, 6], 3)[0].token_ids == theirs)
    """
    assert output_of(program, tiny_model) == "True True"


def test_windows_gets_a_clear_message():
    finished = python("-c", "import os; del os.register_at_fork; import octavo")
    assert "On Windows, install it inside WSL" in finished.stderr.splitlines()[-1]
