"""The KTransformers adapter's retrieval of blocks, quantised caches and saved files."""

import pytest
import torch
from support.plain_torch import assert_near, attend, shuffled_table

import octavo
from octavo.compat import ktransformers
from octavo.compat.ktransformers.kvcache import AnchorType, KVCache, KVCacheConfig, RetrievalType, ggml_type

BLOCK, BLOCKS, HEADS, DIM = 32, 24, 4, 32


def run(*tasks):
    queue = ktransformers.CPUInfer(2)
    for task in tasks:
        queue.submit(task)
    queue.sync()


class Sequence:
    """One row of a batch, with the same tokens in each of four layers."""

    def __init__(
        self, length, anchor=AnchorType.BLOCK_MEAN, kv=ggml_type.FP16, scope=RetrievalType.LAYER, steps=(1, 1, 0)
    ):
        torch.manual_seed(0)
        self.config = KVCacheConfig(4, 2, HEADS, DIM, BLOCK, 2, anchor, kv, scope, *steps, BLOCKS, 1, 2)
        self.cache, self.table, self.lengths = KVCache(self.config), shuffled_table(1, BLOCKS), torch.zeros(1).int()
        self.k, self.v = torch.randn(2, BLOCKS * BLOCK, 2, DIM).half()
        self.where = self.table, self.lengths, 1, BLOCKS
        self.append(length)

    def append(self, count):
        new = [x[int(self.lengths) :][:count] for x in (self.k, self.v)]
        run(
            *(
                self.cache.update_kvcache_fp16(*new, layer, self.table, 1, BLOCKS, self.lengths, count)
                for layer in range(4)
            )
        )
        self.lengths += count

    def attn(self, q, layer=0, token=0, counts=(3, 1, 2)):
        out, lse = torch.empty_like(q), torch.empty(HEADS)
        run(self.cache.attn(q, out, lse, layer, token, 1, 1, BLOCKS, self.table, self.lengths, *counts))
        return out

    def read(self):
        tokens = torch.zeros(2, BLOCKS * BLOCK, 2, DIM).half()
        run(self.cache.get_kvcache_fp16(*tokens, 3, self.table, 1, BLOCKS, self.lengths))
        return tokens[:, : self.lengths]

    def picks(self, q, importance=None):
        """[heads, 3], from the blocks between the first and the last two full ones."""
        keys = self.k.float().view(BLOCKS, BLOCK, 2, DIM).repeat_interleave(2, 2)
        anchors = [
            [keys[:, :: BLOCK // 2].mean(1)],
            None if importance is None else [keys.take_along_dim(importance.topk(2, 1).indices[..., None], 1).sum(1)],
            [keys.amax(1), keys.amin(1)],
            [keys.mean(1)],
            [keys.amax(1)],
        ][self.config.anchor_type]
        scores = torch.stack([q[0] * each for each in anchors]).amax(0).sum(-1).T[:, 1 : self.lengths // BLOCK - 2]
        head_groups = [1, 2, HEADS][self.config.retrieval_type]
        return (
            scores.view(head_groups, HEADS // head_groups, -1)
            .sum(1)
            .topk(3)
            .indices.repeat_interleave(HEADS // head_groups, 0)
            + 1
        )

    def expected(self, q, picks, window):
        blocks, rows = torch.arange(int(self.lengths)) // BLOCK, []
        for head, own in enumerate(picks):
            kept = ((blocks == 0) | (blocks >= window) | torch.isin(blocks, own)).nonzero()[:, 0]
            rows.append(attend(q, self.k[kept], self.v[kept])[0][:, head])
        return torch.stack(rows, 1)


def query(seed=0):
    return torch.randn(1, HEADS, DIM, generator=torch.Generator().manual_seed(seed)).half()


@pytest.mark.parametrize("scope", RetrievalType, ids=lambda each: each.name)
@pytest.mark.parametrize("anchor", AnchorType, ids=lambda each: each.name)
def test_each_anchor_and_scope(anchor, scope):
    case, q, parts = Sequence(20 * BLOCK + 5, anchor, scope=scope), query(), torch.rand(2, BLOCKS, BLOCK, HEADS).half()
    run(case.cache.update_importance(parts[0].flip(1), 1, case.table, 1, BLOCKS, case.lengths, 0))
    run(case.cache.clear_importance_all_layers(*case.where))
    run(*(case.cache.update_importance(part, 1, case.table, 1, BLOCKS, case.lengths * 0, 20 * BLOCK) for part in parts))
    run(case.cache.calc_anchor_all_layers(*case.where))
    assert_near(case.attn(q, 1), case.expected(q, case.picks(q, parts.float().sum(0)), 18), 2e-3)


@pytest.mark.parametrize("anchor", [AnchorType.QUEST, AnchorType.DYNAMIC], ids=lambda each: each.name)
def test_a_block_that_fills_during_decode_can_be_picked(anchor):
    case, q = Sequence(10 * BLOCK - 1, anchor), query()
    run(
        case.cache.update_importance(
            torch.rand(BLOCKS * BLOCK, HEADS).half(), 0, case.table, 1, BLOCKS, case.lengths, 0
        )
    )
    run(case.cache.calc_anchor_all_layers(*case.where))
    case.attn(q)
    case.k[11 * BLOCK : 12 * BLOCK] += 30 * q[0].view(2, 2, DIM).sum(1)  # scores far above 88
    case.append(6 * BLOCK)
    assert_near(case.attn(q), case.attn(q, counts=(-1, 0, 0)), 2e-3)


def test_reuse_across_layers_and_tokens():
    case, (a, b) = Sequence(20 * BLOCK - 1, steps=(2, 2, 1)), map(query, (1, 2))
    dense, picks = case.attn(a, counts=(-1, 0, 0)), case.picks(a)
    assert torch.equal(case.attn(a, 0), dense)  # there is no choice yet
    assert_near(case.attn(a, 1), case.expected(a, picks, 17), 2e-3)
    case.append(2)
    for layer, token in (0, 2), (1, 1):
        assert_near(case.attn(b, layer, token), case.expected(b, picks, 17), 2e-3)
    dense = case.attn(b, 2)  # another group
    assert torch.equal(case.attn(b, 0, counts=(-1, 0, 0)), dense)
    assert torch.equal(case.attn(b, 1, 1), dense)  # the dense call erased the choice
    assert_near(case.attn(b, 1, 2), case.expected(b, case.picks(b), 18), 2e-3)


def test_attn_with_kvcache_keeps_the_first_64_tokens():
    case, q = Sequence(20 * BLOCK), query()
    out, lse, new = torch.empty_like(q), torch.empty(HEADS), (case.k[20 * BLOCK], case.v[20 * BLOCK])
    run(case.cache.attn_with_kvcache(q, *new, out, lse, 0, 0, 1, 1, BLOCKS, case.table, case.lengths, 0, 1))
    assert_near(out, case.expected(q, torch.ones(HEADS, 1), 19), 2e-3)


@pytest.mark.parametrize(("kv", "error"), [(ggml_type.Q8_0, 0.02), (ggml_type.Q4_0, 0.3)], ids=["Q8_0", "Q4_0"])
def test_a_quantised_cache(kv, error):
    whole, case, q = Sequence(9 * BLOCK + 9, kv=kv), Sequence(7 * BLOCK - 2, kv=kv), query()
    for _ in range(2 * BLOCK + 11):
        case.append(1)
    assert torch.equal(case.read(), whole.read())
    assert torch.equal(case.read()[0, -9:], case.k[9 * BLOCK :][:9])
    assert_near(case.attn(q, counts=(-1, 0, 0)), attend(q, *case.read())[0], error / 10)
    assert torch.equal(case.attn(q), whole.attn(q))

    case.lengths[0], case.k[40:45] = 40, 1  # writing into the middle leaves the rest of the block
    case.append(5)
    case.lengths[0] = 100
    torch.testing.assert_close(case.read(), torch.stack([case.k, case.v])[:, :100], atol=2 * error, rtol=0)
    run(case.cache.clear_kvcache_all_layers(*case.where))
    case.lengths[0] = 45
    assert not case.read().any()


@pytest.mark.parametrize("kv", [ggml_type.FP16, ggml_type.Q4_0], ids=lambda each: each.name)
def test_dump_and_load(tmp_path, kv):
    source = Sequence(650, AnchorType.DYNAMIC, kv)
    other = Sequence(99, AnchorType.DYNAMIC, kv)
    q = query()
    path = tmp_path / "kv"
    run(
        source.cache.update_importance(
            torch.rand(BLOCKS * BLOCK, HEADS).half(), 0, source.table, 1, BLOCKS, source.lengths, 0
        )
    )
    run(
        source.cache.calc_anchor_all_layers(*source.where),
        source.cache.dump_kvcache(source.table.data_ptr(), 650, str(path)),
    )

    whole, before = path.read_bytes(), other.read()
    path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    with pytest.raises(octavo.BadCacheFile, match="checksum"):
        run(other.cache.load_kvcache(path))
    assert torch.equal(other.read(), before)

    path.write_bytes(whole)
    run(other.cache.load_kvcache(path))
    other.table[:], other.lengths[0] = torch.arange(BLOCKS), other.cache.get_cache_total_len()
    assert torch.equal(other.read(), source.read())
    assert torch.equal(other.attn(q), source.attn(q))


def test_settings_for_retrieval_are_checked_before_anything_is_written():
    case, q = Sequence(20 * BLOCK, steps=(2, 1, 2)), query()
    task = case.cache.attn_with_kvcache(
        q, case.k[0], case.v[0], q, torch.empty(HEADS), 0, 0, 1, 1, BLOCKS, *case.where[:2], 1, 1
    )
    with pytest.raises(ValueError, match="layer_offset"):
        run(task)
    assert case.lengths == 20 * BLOCK
