"""Threads, forks and Ctrl-C, all at once and at any moment, change no result and leak no page."""

import signal

import pytest
from support.processes import output_of

import octavo
from octavo.cache.allocator import PageAllocator

SOAK = """
    import contextvars, os, random, signal, sys, threading
    import numpy as np
    import octavo

    rounds, llm = int(sys.argv[2]), octavo.LLM(sys.argv[1], kv=sys.argv[3], capacity=1024)
    prompts = [list(range(2, 2 + n)) for n in (3, 70, 130, 200)]
    answer = lambda prompt: [each.token_ids for each in llm.generate(prompt, 5, 0.5, n=2, seed=0)]
    expected, done, faults = list(map(answer, prompts)), threading.Event(), []
    x = np.random.randn(300, 256).astype("f4")
    product = (linear := octavo.Linear(x))(x)

    def ask():
        number = random.randrange(len(prompts))
        assert answer(prompts[number]) == expected[number]

    def multiply():
        with octavo.Stream() as stream:
            result = linear(x)
        stream.synchronize()
        assert np.array_equal(result, product)

    def fork():
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                ask(), multiply()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def repeat(action, pause):
        while not done.wait(pause):
            try:
                action()
            except BaseException as error:
                faults.append(repr(error))

    threads = [threading.Thread(target=repeat, args=pair) for pair in [(ask, 0.02), (multiply, 0.02), (fork, 0.2)]]
    for thread in threads:
        thread.start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    interrupts, lost = 0, []
    sys.unraisablehook = lost.append  # as when Ctrl-C lands in a finaliser
    while interrupts < rounds:
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.004))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                contextvars.copy_context().run(random.choice([ask, ask, multiply]))  # as `with` may not exit
        except KeyboardInterrupt:
            interrupts += 1
    done.set()
    for thread in threads:
        thread.join()
    ask()
    llm.forget()
    print(faults[:3], llm.cache.nbytes, np.array_equal(linear(x), product))
"""


@pytest.mark.parametrize(("presses", "length"), [(1, 200), (2, 0)])
def test_ctrl_c_waits_for_a_caches_bookkeeping_unless_it_is_pressed_again(monkeypatch, presses, length):
    cache, take, signals = octavo.KVCache(1, 1, 1, 256), PageAllocator.take, [signal.SIGINT] * presses

    def interrupted(allocator):
        while signals:
            signal.raise_signal(signals.pop())
        return take(allocator)

    monkeypatch.setattr(PageAllocator, "take", interrupted)
    sequence, handler = cache.new_sequence(), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        cache.extend([sequence], [200])
    assert (cache.length(sequence), signal.signal(signal.SIGINT, handler)) == (length, signal.default_int_handler)


@pytest.mark.parametrize("kv", ["f32", "int8"])
def test_soak(tiny_model, kv, pytestconfig):
    rounds = 20_000 if pytestconfig.getoption("hypothesis_profile") == "thorough" else 1000
    assert output_of(SOAK, tiny_model, rounds, kv) == "[] 0 True"
