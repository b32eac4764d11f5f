import threading

import pytest
import torch
from support.plain_torch import assert_near, attend, gathered, shuffled_table
from support.processes import output_of

from octavo.compat import ascend as torch_npu


class Call:
    """One query for each sequence, over shuffled pages of 16."""

    def __init__(self, lengths, heads=4, kv_heads=2, key_dim=32, value_dim=24, dtype=torch.float32):
        self.lengths, self.table = lengths, shuffled_table(len(lengths), 8)
        self.q, self.keys = (
            torch.rand(*shape, key_dim).mul(2).sub(1).to(dtype)
            for shape in ((len(lengths), heads), (self.table.numel(), 16, kv_heads))
        )
        self.values = torch.rand(*self.keys.shape[:3], value_dim).mul(2).sub(1).to(dtype)
        self.out = torch.zeros(len(lengths), heads, value_dim, dtype=dtype)

    def __call__(self, function=torch_npu.atb._npu_paged_attention_v2, **options):
        options = {
            "value_cache": self.values,
            "num_heads": self.q.shape[1],
            "num_kv_heads": self.keys.shape[2],
            "out": self.out,
        } | options
        return function(self.q, self.keys, self.table, self.lengths, **options)

    def expected(self, scale=1.0, bias=None):
        bias = (torch.zeros(128) if bias is None else bias).expand(*self.q.shape[:2], 1, -1)
        rows = zip(self.q, self.table, self.lengths, bias, strict=True)
        return torch.cat(
            [
                attend(q[None], gathered(self.keys, t, n), gathered(self.values, t, n), scale, bias=b[..., :n])[0]
                for q, t, n, b in rows
            ]
        )


def alibi(heads, dtype):
    return (2 ** -torch.linspace(8 / heads, 8, heads)[:, None, None] * torch.arange(-127, 1)).to(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.001), (torch.bfloat16, 0.005)])
def test_every_value_size_under_288_with_an_alibi_bias(dtype, tolerance):
    call, bias = Call([128], 32, 32, 288, 287, dtype), alibi(32, dtype)
    expected, values = call.expected(288**-0.5, bias), call.values
    for size in range(1, 288):
        options = {"value_cache": values[..., :size].contiguous(), "out": torch.empty(1, 32, size, dtype=dtype)}
        assert_near(call(mask=bias, mask_type=2, scale_value=288**-0.5, **options), expected[..., :size], tolerance)


@pytest.mark.parametrize(
    ("mask_type", "shape", "as_bias"),
    [
        (1, (1,), (1, 1, 1)),
        (1, (4, 1), (4, 1, 1)),
        (2, (4, 4, 1), (4, 4, 1)),
        (2, (4, 1, 1), (4, 1, 1)),
        (2, (4, 1), (1, 4, 1)),
    ],
)
@pytest.mark.every_device
def test_each_form_of_mask(mask_type, shape, as_bias):
    call, mask = Call(torch.tensor([100, 1, 17, 128]).int()), torch.randn(*shape, 130)
    assert call(mask=mask, mask_type=mask_type) is call.out
    assert_near(call.out, call.expected(bias=mask.view(*as_bias, -1)), 1e-5)
    assert_near(call(mask=mask), call.expected(), 1e-5)


@pytest.mark.every_device
def test_mla():
    call = Call([100, 7], 16, 1, 576, 512)
    call.values = call.keys[..., :512]
    torch_npu._npu_paged_attention_mla(call.q, call.keys, 1, 16, 0.3, call.table, call.lengths, 512, call.out)
    assert_near(call.out, call.expected(0.3), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 0}, "num_kv_heads 4"),
        ({"num_heads": 8}, "num_heads is 8"),
        ({"mask_type": 1}, "no mask"),
        ({"mask_type": 3}, "mask_type"),
        ({"mask_type": 1, "mask": torch.zeros(4, 1, 128)}, "mask has shape"),
        ({"mask_type": 1, "mask": torch.zeros(1, 99)}, "shorter"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Call([100])(**options)


@pytest.mark.parametrize("update_first", [True, False])
@pytest.mark.every_device(interpreted=False)
def test_a_capture_is_updated_from_a_second_stream_behind_an_event(update_first):
    call, npu = Call([128], 32, 32, 288, 128, torch.float16), torch_npu.npu
    options = {"mask": alibi(32, torch.float16), "mask_type": 2, "scale_value": 288**-0.5}
    options["workspace"] = call(torch_npu.atb._npu_paged_attention_v2_get_workspace, **options)
    assert options["workspace"].dtype == torch.uint8
    graph, event, update_stream = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
    with npu.graph(graph):
        stream = npu.current_stream()
        event.wait(stream)
        event.reset(stream)
        npu.graph_task_group_begin(stream)
        call(**options)
        handle = npu.graph_task_group_end(stream)

    def update():
        with npu.stream(update_stream):
            npu.graph_task_update_begin(npu.current_stream(), handle)
            call(**options)
            npu.graph_task_update_end(update_stream)
            assert not call.out.any()
            event.record(update_stream)

    for length in 64, 99:
        call.lengths, updater = [length], threading.Timer(0.05, update)
        call.out.zero_()
        update() if update_first else updater.start()
        graph.replay()
        assert torch.equal(call.out, call(**options, out=torch.empty_like(call.out)))


def test_a_replay_that_would_wait_for_ever_raises():
    program = """
        from octavo.compat.ascend import npu
        with npu.graph(graph := npu.NPUGraph()):
            npu.ExternalEvent().wait(npu.current_stream())
        try:
            graph.replay()
        except Exception as error:
            print(error)
    """
    assert "record before replay" in output_of(program)


@pytest.mark.every_device
def test_reshape_and_cache_skips_negative_slots():
    (k, v), caches = torch.randn(2, 3, 2, 8), torch.zeros(2, 2, 4, 2, 8)
    torch_npu._npu_reshape_and_cache(k, v, *caches, torch.tensor([5, -1, 2]).int())
    expected = torch.zeros(2, 8, 2, 8)
    expected[:, [5, 2]] = torch.stack([k, v])[:, [0, 2]]
    assert torch.equal(caches.flatten(1, 2), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("layer_id", [None, 1, torch.tensor([2]).int()], ids=["one layer", "number", "tensor"])
@pytest.mark.every_device
def test_sixteen_sequences_are_appended_with_mixed_statuses(dtype, layer_id):
    counts, status = torch.randint(0, 30, [16]).int(), [0, 1, 1, 0] * 4
    ends, cache = counts + torch.randint(0, 35, [16]).int(), (torch.randn(3, 16, 64, 200) * 40).to(dtype)
    new, expected, layer = (torch.randn(counts.sum(), 200) * 40).to(dtype), cache.clone(), int(layer_id or 0)
    for b, rows in enumerate(new.split(counts.tolist())):
        if status[b]:
            expected[layer, b, ends[b] - counts[b] : ends[b]] = rows
    given = cache[0] if layer_id is None else cache
    assert torch_npu.kv_cache_operation(new, layer_id, given, ends, counts.tolist(), status) is given
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(
    ("layer", "ends", "counts"), [(2, [2, 2], [1, 2]), (0, [2, 5], [1, 2]), (0, [2, 1], [1, 2]), (0, [2, 2], [1, 1])]
)
def test_a_bad_append_writes_nothing(layer, ends, counts):
    cache = torch.zeros(2, 2, 4, 8).half()
    with pytest.raises(ValueError, match=r"layer_id|lengths|new tokens"):
        torch_npu.kv_cache_operation(torch.ones(3, 8).half(), layer, cache, ends, counts)
    assert not cache.any()
