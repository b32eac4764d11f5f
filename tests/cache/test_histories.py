"""Any history of calls leaves each sequence with the tokens that a list would have."""

import itertools
import tempfile

import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from support.batches import scrambled_cache

import octavo

PAGES, WINDOW = 30, 40
# The error allowed in a key. Keys are whole numbers, so a token in the wrong place exceeds it.
TOLERANCES = {"f32": 0, "int8": 0.45}


class PlainLists(stateful.RuleBasedStateMachine):
    @stateful.initialize(dtype=st.sampled_from(list(TOLERANCES)), window=st.sampled_from([None, WINDOW]))
    def start(self, dtype, window):
        self.cache = scrambled_cache(2, 1, 1, PAGES * 16, dtype, page_size=16, window=[None, window])
        self.lists, self.numbers = {self.cache.new_sequence(): []}, itertools.cycle(range(29))
        self.tolerance, self.windows = TOLERANCES[dtype], [0, window or 0]

    def any_sequence(self, data):
        return data.draw(st.sampled_from(range(len(self.lists))).map(list(self.lists).__getitem__))

    @stateful.rule(data=st.data())
    def extend_and_attend(self, data):
        counts = [data.draw(st.sampled_from([0, 1, 5, 16, 23, 130])) for _ in self.lists]
        if not self.cache.can_extend(self.lists, counts):
            with pytest.raises(octavo.CacheFull):
                self.cache.extend(self.lists, counts)
            return
        new, step = [list(itertools.islice(self.numbers, n)) for n in counts], self.cache.extend(self.lists, counts)
        rows, ends = np.concatenate(new, dtype=np.float32).reshape(-1, 1, 1), []
        for tokens, more in zip(self.lists.values(), new, strict=True):
            ends += [tokens + more[: count + 1] for count in range(len(more))]
            tokens += more
        for layer, window in enumerate(self.windows):
            self.cache.write(layer, rows, -rows, step)
            means = -octavo.attention(0 * rows, self.cache, layer, step).ravel()
            np.testing.assert_allclose(means, [np.mean(seen[-window:]) for seen in ends], atol=0.02)

    @stateful.rule(data=st.data())
    def fork(self, data):
        parent = self.any_sequence(data)
        self.lists[self.cache.fork(parent)] = self.lists[parent].copy()

    @stateful.rule(data=st.data())
    def save_and_load(self, data):
        with tempfile.NamedTemporaryFile() as file:
            self.cache.save(original := self.any_sequence(data), file.name)
            if len(self.lists[original]) <= 16 * self.cache.free_pages:
                self.lists[self.cache.load(file.name)] = self.lists[original].copy()
            else:
                with pytest.raises(octavo.CacheFull):
                    self.cache.load(file.name)

    @stateful.rule(data=st.data())
    def truncate(self, data):
        sequence = self.any_sequence(data)
        length = data.draw(st.integers(0, len(self.lists[sequence])))
        if 0 < length < self.cache.shortest(sequence):
            with pytest.raises(ValueError, match="window"):
                self.cache.truncate(sequence, length)
        else:
            self.cache.truncate(sequence, length)
            del self.lists[sequence][length:]

    @stateful.precondition(lambda self: len(self.lists) > 1)
    @stateful.rule(data=st.data())
    def free(self, data):
        self.cache.free(sequence := self.any_sequence(data))
        del self.lists[sequence]

    @stateful.invariant()
    def contents_agree(self):
        for (sequence, tokens), (layer, window) in itertools.product(self.lists.items(), enumerate(self.windows)):
            keys, values = self.cache.read(layer, sequence)
            np.testing.assert_allclose(keys.ravel(), tokens[-window:], rtol=0, atol=self.tolerance)
            assert (-values).ravel().tolist() == tokens[-window:]

    def teardown(self):
        for sequence in getattr(self, "lists", ()):
            self.cache.free(sequence)
        assert not hasattr(self, "cache") or (self.cache.free_pages, self.cache.nbytes) == (PAGES, 0)


TestAnyHistory = PlainLists.TestCase
