"""Every op in float64 NumPy: the specification that the kernels are tested against."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "relu": lambda x: np.maximum(x, 0),
}


def _wide(array: ArrayLike) -> np.ndarray:
    return np.asarray(array).astype(np.float64)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(logits: np.ndarray, extra: ArrayLike = -np.inf) -> tuple[np.ndarray, np.ndarray]:
    """Weights along the last axis, and their LSE. `extra` is one more logit in the denominator."""
    lse = np.logaddexp(np.logaddexp.reduce(logits, axis=-1, initial=-np.inf), _wide(extra))
    return np.exp(logits - np.where(lse == -np.inf, 0, lse)[..., None]), lse


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: np.ndarray | None = None,
    query_offset: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The output and LSE of one sequence: q [tokens, q_heads, dim], k and v [length, kv_heads, dim]."""
    queries, keys, values = _wide(q), _wide(k), _wide(v)
    (tokens, heads, dim), length = queries.shape, len(keys)
    keys, values = (np.repeat(x, heads // x.shape[1], axis=1).swapaxes(0, 1) for x in (keys, values))
    positions = length - tokens + np.arange(tokens) + query_offset
    behind = positions[:, None, None] - np.arange(length)  # [tokens, 1, keys]

    logits = (queries.swapaxes(0, 1) @ keys.swapaxes(1, 2)).swapaxes(0, 1) * (dim**-0.5 if scale is None else scale)
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits = logits - _wide(alibi_slopes)[:, None] * abs(behind)
    left, right = window if isinstance(window, tuple) else (-1 if window is None else window - 1, -1)
    right = 0 if causal else right
    visible = ((left < 0) | (behind <= left)) & ((right < 0) | (-behind <= right))
    if mask is not None:
        additive = (np.where(mask, 0, -np.inf) if mask.dtype == bool else _wide(mask))[..., :length]
        visible, logits = visible & (additive != -np.inf), logits + additive

    weights, lse = _softmax(np.where(visible, logits, -np.inf), -np.inf if sinks is None else sinks)
    return (weights.swapaxes(0, 1) @ values).swapaxes(0, 1), lse


def merge_states(outputs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    weights, lse = _softmax(np.stack([_wide(part) for part in lses], axis=-1))
    return np.einsum("...s,s...d->...d", weights, np.stack([_wide(part) for part in outputs])), lse


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> np.ndarray:
    return _wide(x) @ _wide(weight).T + (0 if bias is None else _wide(bias))


def mlp(
    x: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    activation: str = "silu",
    *,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
) -> np.ndarray:
    return linear(ACTIVATIONS[activation](linear(x, gate, gate_bias)) * linear(x, up, up_bias), down, down_bias)


def route(logits: ArrayLike, choices: int, normalise: bool = True) -> tuple[np.ndarray, np.ndarray]:
    ids = np.argsort(-_wide(logits), axis=-1, kind="stable")[..., :choices]
    weights = np.take_along_axis(_softmax(_wide(logits))[0], ids, axis=-1)
    return ids, weights / weights.sum(axis=-1, keepdims=True) if normalise else weights


def moe(
    x: np.ndarray,
    gate: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    expert_ids: np.ndarray,
    weights: np.ndarray,
    activation: str = "silu",
) -> np.ndarray:
    result = np.zeros((*x.shape[:-1], down.shape[1]))
    for expert, matrices in enumerate(zip(gate, up, down, strict=True)):
        share = np.where(expert_ids == expert, _wide(weights), 0).sum(axis=-1, keepdims=True)
        result += share * mlp(x, matrices[0], matrices[1], matrices[2], activation)
    return result


def rms_norm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-6) -> np.ndarray:
    return _wide(x) / np.sqrt(np.mean(_wide(x) ** 2, axis=-1, keepdims=True) + eps) * _wide(weight)


def rope(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, positions: np.ndarray | None = None, *, interleaved: bool = False
) -> np.ndarray:
    result = _wide(x)
    rows = np.arange(len(result)) if positions is None else positions
    cosine, sine = _wide(cos)[rows, None], _wide(sin)[rows, None]
    pairs = np.arange(cosine.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * cosine - b * sine, b * cosine + a * sine
    return result


def add(x: ArrayLike, y: ArrayLike, scale: float = 1.0) -> np.ndarray:
    return _wide(x) + scale * _wide(y)
