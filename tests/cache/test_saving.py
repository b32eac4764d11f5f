"""Saved sequences: round trips, the documented format, older files, and files that must be refused."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_with_torch
from support.batches import scrambled_cache
from support.gpu import use_triton
from support.numbers import assert_same_bits, normal
from support.processes import python

import octavo
from octavo.cache import saved

FIXTURES = Path(__file__).parent / "format-1"


def append(cache, sequence, k):
    step = cache.extend([sequence], [len(k)])
    for layer in range(cache.layers):
        values = None if cache.values_in_keys else k[..., : cache.value_dim] + layer
        cache.write(layer, k * (1 + layer), values, step)
    return sequence


def new_cache(dtype="f16", **options):
    return scrambled_cache(2, 2, 21, 1024, dtype, **{"value_dim": 19, "page_size": 16, "model_id": "one"} | options)


def assert_same_tokens(one, a, other, b):
    for layer in range(one.layers):
        for actual, expected in zip(one.read(layer, a), other.read(layer, b), strict=True):
            assert_same_bits(actual, expected)


def check_round_trip(path, length, source, destination):
    source.save(a := append(source, source.new_sequence(), normal(length, 2, 21)), path)
    assert_same_tokens(source, a, destination, b := destination.load(path))
    for cache, sequence in (source, a), (destination, b):
        append(cache, sequence, normal(70, 2, 21))
    assert_same_tokens(source, a, destination, b)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(saved, "_CHUNK_TOKENS", 100)


@pytest.fixture
def path(tmp_path):
    cache = new_cache("int8")
    cache.save(append(cache, cache.new_sequence(), normal(150, 2, 21)), tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.every_device
@pytest.mark.parametrize("length", [0, 5, 224, 230])
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_a_loaded_sequence_is_the_same_and_goes_on_the_same(tmp_path, dtype, length):
    check_round_trip(tmp_path / "state", length, new_cache(dtype), new_cache(dtype))


@pytest.mark.parametrize("dtype", ["f32", "int4", ("bf16", "int4")], ids=str)
def test_a_file_does_not_depend_on_the_pages(tmp_path, dtype):
    check_round_trip(tmp_path / "state", 333, new_cache(dtype, page_size=128), new_cache(dtype, page_size=64))


@pytest.mark.every_device
def test_values_in_keys_are_saved_once(tmp_path):
    check_round_trip(tmp_path / "state", 130, new_cache(values_in_keys=True), new_cache(values_in_keys=True))
    assert sorted(load_file(tmp_path / "state")) == ["0.keys", "1.keys", "checksums"]


def test_a_file_moves_between_the_cpu_and_a_gpu(path, monkeypatch):
    on_cpu = new_cache("int8")
    expected = on_cpu.read(1, on_cpu.load(path))
    for _ in use_triton(monkeypatch):
        on_gpu = new_cache("int8")
        np.testing.assert_allclose(on_gpu.read(1, sequence := on_gpu.load(path))[1], expected[1], rtol=1e-3)
        on_gpu.save(sequence, path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_the_format_is_as_documented(tmp_path):
    cache = new_cache("int4")
    cache.save(sequence := append(cache, cache.new_sequence(), normal(35, 2, 21)), tmp_path / "state")
    tensors = load_with_torch(tmp_path / "state")
    for side, expected in zip(["keys", "values"], cache.read(1, sequence), strict=True):
        packed, ranges = tensors[f"1.{side}"], tensors[f"1.{side}.ranges"].float()
        codes = torch.stack([packed & 15, packed >> 4], -1).view(2, 16, 2, -1)[..., : expected.shape[-1]]
        step, minimum = (each[:, None] if side == "keys" else each.mT[..., None] for each in ranges.unbind(2))
        numbers = torch.cat([(codes * step + minimum).flatten(0, 1).half(), tensors[f"1.{side}.open"]])
        assert_same_bits(numbers.numpy(), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.02), ("int8", 0.02), ("int4", 0.3)])
def test_files_of_format_1_still_open(dtype, tolerance):
    cache, k = new_cache(dtype), np.sin(np.arange(20 * 2 * 21, dtype=np.float32)).reshape(20, 2, 21)
    keys, values = cache.read(1, cache.load(FIXTURES / f"{dtype}.safetensors"))
    np.testing.assert_allclose(np.float32(keys), 2 * k, atol=tolerance)
    np.testing.assert_allclose(np.float32(values), k[..., :19] + 1, atol=tolerance)


def assert_refused(path, message, cache=None):
    cache = cache or new_cache("int8")
    sequence, free = append(cache, cache.new_sequence(), normal(20, 2, 21)), cache.free_pages
    before, nbytes = cache.read(0, sequence)[0], cache.nbytes
    with pytest.raises(octavo.BadCacheFile, match=message) as refusal:
        cache.load(path)
    assert str(path) in str(refusal.value)
    assert (cache.free_pages, cache.nbytes) == (free, nbytes)
    assert_same_bits(cache.read(0, sequence)[0], before)


def test_any_truncation_or_flipped_bit_is_refused(path):
    whole = path.read_bytes()
    for at in [*range(0, len(whole), 401), len(whole) - 1]:
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            assert_refused(path, "corrupt|not a sequence|version")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": "3"}, "version '3'.*upgrade"), ({"format": "pt"}, "not a sequence"), ({"length": "1"}, "corrupt")],
)
def test_other_metadata_is_refused(path, changes, message):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path.with_name("other"), metadata | changes)
    assert_refused(path.with_name("other"), message)


def test_another_model_or_kind_of_cache_is_refused(path):
    assert_refused(path, "another model.*'one'.*'two'", new_cache("int8", model_id="two"))
    assert_refused(path, "key_dtype is 'int8'", new_cache("f16"))
    assert_refused(path, "value_dim is '19'", new_cache("int8", value_dim=20))
    assert_refused(path.parent, "not a regular file")
    with pytest.raises(FileNotFoundError, match="missing"):
        new_cache().load(path.with_name("missing"))


def test_a_cache_without_room_is_unchanged(path):
    cache = new_cache("int8")
    cache.extend([cache.new_sequence()], [896])
    with pytest.raises(octavo.CacheFull):
        cache.load(path)
    assert cache.free_pages == 8


def test_what_cannot_be_saved(tmp_path):
    cache = new_cache()
    for place, message in (tmp_path, "not a regular file"), (tmp_path / "no" / "state", "no/state"):
        with pytest.raises((OSError, ValueError), match=message):
            cache.save(cache.new_sequence(), place)
    cache.extend([sequence := cache.new_sequence()], [3])
    with pytest.raises(octavo.UnwrittenTokens):
        cache.save(sequence, tmp_path / "state")
    assert not os.listdir(tmp_path)


_SAVE_PAST_A_LIMIT = """
import resource, signal, sys, numpy, octavo
cache, k = octavo.KVCache(1, 1, 64, 4096), numpy.ones((4096, 1, 64), numpy.float16)
cache.write(0, k, k, cache.extend([sequence := cache.new_sequence()], [4096]))
cache.read(0, sequence)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))
cache.save(sequence, sys.argv[1])
"""


def test_a_save_that_runs_out_of_room_or_is_killed_leaves_the_old_file(path):
    old = path.read_bytes()
    assert f"File too large: '{path}'" in python("-c", _SAVE_PAST_A_LIMIT, path, "SIG_IGN").stderr
    assert os.listdir(path.parent) == [path.name]
    assert python("-c", _SAVE_PAST_A_LIMIT, path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old
