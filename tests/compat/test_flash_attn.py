import pytest
import torch
from support.gpu import unseen
from support.plain_torch import assert_near, attend, gathered, shuffled_table

import octavo
from octavo.compat import flash_attn
from octavo.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


@pytest.fixture(
    params=[
        {},
        {"causal": True},
        {"window": (20, 2), "scale": 0.5},
        {"causal": True, "softcap": 5.0, "slopes": True},
    ],
    ids=["plain", "causal", "window", "biased"],
)
def options(request):
    return request.param | ({"slopes": torch.arange(4) / 9} if "slopes" in request.param else {})


def flash(options):
    names = {"window": "window_size", "scale": "softmax_scale", "slopes": "alibi_slopes"}
    return {names.get(name, name): value for name, value in options.items()}


def sharp(*shape):
    return 3 * torch.randn(shape)


def assert_sequences(outs, lses, expected, tolerance=1e-4):
    for out, lse, (their_out, their_lse) in zip(outs, lses, expected, strict=True):
        assert_near(out, their_out, tolerance)
        assert_near(lse, their_lse, tolerance)


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (5, 130), (9, 4), (3, 0)])
@pytest.mark.every_device(interpreted=False)
def test_dense(options, queries, keys):
    q, (k, v) = sharp(2, queries, 4, 32), torch.randn(2, keys, 2, 2, 32).unbind(2)
    out, lse, probabilities = flash_attn_func(q, k, v, return_attn_probs=True, **flash(options))
    assert probabilities is None
    assert_sequences(out, lse, [attend(*sequence, **options) for sequence in zip(q, k, v, strict=True)])
    assert torch.equal(flash_attn_func(q, k, v, **flash(options)), out)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.every_device
def test_varlen(options, paged):
    counts, lengths, table, pools = [3, 0, 40, 2], [70, 5, 40, 0], shuffled_table(4, 5), torch.randn(2, 20, 16, 2, 32)
    q, (ks, vs) = (
        sharp(45, 4, 32),
        ([gathered(pool, *row) for row in zip(table, lengths, strict=True)] for pool in pools),
    )
    ends = [torch.tensor([0, *sizes]).cumsum(0).int() for sizes in (counts, lengths)]
    k, v = pools if paged else (torch.cat(ks), torch.cat(vs))
    out, lse, _ = flash_attn_varlen_func(
        q, k, v, *ends, 40, 70, return_attn_probs=True, block_table=table if paged else None, **flash(options)
    )
    expected = [attend(*sequence, **options) for sequence in zip(q.split(counts), ks, vs, strict=True)]
    assert_sequences(out.split(counts), lse.split(counts, 1), expected)


def rotated(x, angles, interleaved):
    pairs, x = angles.shape[1], x.clone()
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles)[:, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("interleaved", [None, False, True])
@pytest.mark.parametrize("cache_kind", ["dense", "indexed", "padded", "paged"])
@pytest.mark.every_device
def test_appending_to_a_cache(options, interleaved, cache_kind):
    q, (k, v), old, angles = (
        sharp(3, 5, 4, 32),
        torch.randn(2, 3, 5, 2, 32),
        torch.tensor([14, 75, 3]).int(),
        torch.randn(80, 12),
    )
    caches, table, starts, extra = torch.randn(2, 4, 80, 2, 32), torch.arange(3)[:, None], [0] * 3, {}
    if cache_kind == "paged":
        caches, extra["block_table"] = torch.randn(2, 15, 16, 2, 32), (table := shuffled_table(3, 5))
    elif cache_kind == "indexed":
        extra["cache_batch_idx"] = (table := torch.tensor([[3], [0], [2]]).int())[:, 0]
    elif cache_kind == "padded":
        extra["cache_leftpad"] = starts = torch.tensor([9, 0, 3]).int()
    if interleaved is not None:
        extra |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    expected_caches, expected = caches.clone(), []
    for b in range(3):
        places, queries, keys = old[b] + torch.arange(5), q[b], k[b]
        if interleaved is not None:
            moving = "causal" in options or "window" in options
            queries = rotated(queries, angles[places if moving else places[:1]], interleaved)
            keys = rotated(keys, angles[places], interleaved)
        expected_caches[:, table[b, places // caches.shape[2]], places % caches.shape[2]] = torch.stack([keys, v[b]])
        expected.append(
            attend(queries, *(gathered(x, table[b], old[b] + 5)[starts[b] :] for x in expected_caches), **options)
        )

    results = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=old, return_softmax_lse=True, **extra, **flash(options)
    )
    assert_sequences(*results, expected)
    assert_near(caches, expected_caches, 1e-6)
    assert old.tolist() == [14, 75, 3]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("length", [None, 33])
@pytest.mark.every_device
def test_decoding_in_half_precision(dtype, tolerance, length):
    q, (k, v) = sharp(2, 1, 8, 64).to(dtype), torch.randn(2, 2, 90, 2, 64).to(dtype)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=4)
    assert out.dtype == dtype
    assert_near(out, torch.stack([attend(q[b], k[b, :length], v[b, :length])[0] for b in range(2)]), tolerance)


def test_numpy_on_a_stream():
    q, k, v, *caches = torch.randn(5, 1, 4, 2, 8).numpy()
    with octavo.Stream() as stream:
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    stream.synchronize()
    assert (out == flash_attn_func(q, k, v)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 8}, r"lengths\[0\] is 9"),
        ({"cache_seqlens": torch.tensor([-1])}, "new tokens"),
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"cache_leftpad": torch.tensor([5])}, r"starts\[0\] is 5"),
        ({"cache_batch_idx": torch.tensor([2])}, "not one of the 2 pages"),
        ({"cache_batch_idx": torch.tensor([0]), "block_table": torch.tensor([[0]])}, "both"),
        ({"v": None}, "k, v"),
        ({"rotary_cos": torch.ones(9, 4)}, "rotary_sin"),
        ({"rotary_cos": torch.ones(3, 4), "rotary_sin": torch.ones(3, 4)}, "have 3 rows"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"q": torch.ones(1, 1, 2, 8, requires_grad=True)}, "gradients"),
        ({"sinks": torch.ones(2)}, "sinks"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(changes, message):
    caches, x = torch.zeros(2, 2, 8, 2, 8), torch.ones(1, 1, 2, 8)
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(
            **{"q": x, "k_cache": caches[0], "v_cache": caches[1], "k": x, "v": x, "cache_seqlens": 3} | changes
        )
    assert not caches.any()


def test_training_is_refused_and_inference_is_not():
    x = torch.ones(1, 3, 1, 8, requires_grad=True)
    with pytest.raises(ValueError, match="gradients"):
        flash_attn_func(x, x, x)
    with torch.no_grad():
        assert torch.equal(flash_attn_func(x, x, x), x)
        with pytest.raises(ValueError, match="dropout_p"):
            flash_attn_func(x, x, x, 0.1)
        with pytest.raises(ValueError, match="cu_seqlens_k must rise"):
            flash_attn_varlen_func(x[0], x[0], x[0], torch.tensor([0, 1, 3]), torch.tensor([0, 3, 2]), 3, 3)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.every_device
def test_rows_outside_the_offsets_are_left_out(paged, kernels):
    q, (k, v), slopes = sharp(20, 4, 32), torch.randn(2, 32, 2, 32), torch.rand(2, 4)
    offsets = unseen if kernels == "triton" else torch.tensor
    pages = (k.view(2, 16, 2, 32), v.view(2, 16, 2, 32)) if paged else (k, v)
    key_ends, table = ([0, 16, 25], torch.tensor([[0], [1]])) if paged else ([2, 16, 25], None)
    options = {"alibi_slopes": slopes, "return_attn_probs": True, "block_table": table}
    out, lse, _ = flash_attn_varlen_func(q, *pages, offsets([3, 8, 17]), offsets(key_ends), 9, 16, **options)
    spans = (slice(3, 8), slice(key_ends[0], 16)), (slice(8, 17), slice(16, 25))
    expected = [attend(q[rows], k[keys], v[keys], slopes=own) for (rows, keys), own in zip(spans, slopes, strict=True)]
    assert_sequences(out[3:17].split([5, 9]), lse[:, 3:17].split([5, 9], 1), expected)
    assert not out[:3].any() and not out[17:].any()


def test_the_packed_functions():
    qkv, ends = torch.randn(2, 9, 3, 4, 32), torch.tensor([0, 9, 18])
    (q, k, v), flat = qkv.unbind(2), qkv.flatten(0, 1)
    expected = torch.stack([attend(*each, causal=True)[0] for each in zip(q, k, v, strict=True)])
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, ends, 9, causal=True),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], ends, ends, 9, 9, causal=True),
    ):
        assert_near(out.view(expected.shape), expected, 1e-5)
    with pytest.raises(ValueError, match=r"kv has shape .* must be \[batch, tokens, 2, heads, dim\]"):
        flash_attn.flash_attn_kvpacked_func(q, qkv)
