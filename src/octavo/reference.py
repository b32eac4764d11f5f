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


def _f64(array: ArrayLike) -> np.ndarray:
    return np.asarray(array).astype(np.float64)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(logits: np.ndarray, extra: ArrayLike = -np.inf) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax along the last axis, and its log-sum-exp (LSE).

    `extra` is one more logit in the denominator: an attention sink. A row that is all -inf gives zeros.
    """
    lse = np.logaddexp(np.logaddexp.reduce(logits, axis=-1, initial=-np.inf), _f64(extra))
    return np.exp(logits - np.where(lse == -np.inf, 0, lse)[..., None]), lse


def _for_each_query_head(kv: ArrayLike, heads: int) -> np.ndarray:
    """Repeat keys or values [length, kv_heads, dim] for each query head of their group, as [heads, length, dim]."""
    array = _f64(kv)
    return np.repeat(array, heads // array.shape[1], axis=1).swapaxes(0, 1)


def _window_sides(window: int | tuple[int, int] | None, causal: bool) -> tuple[int, int]:
    """Return how many keys a query sees before and after its own position. -1 means no limit."""
    if window is None:
        left, right = -1, -1
    elif isinstance(window, tuple):
        left, right = window
    else:
        left, right = window - 1, -1
    return left, 0 if causal else right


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
    """Return one sequence's output [tokens, q_heads, value_dim] and its LSE [tokens, q_heads].

    `q` is [tokens, q_heads, dim], and `k` and `v` are [length, kv_heads, dim]. The queries are the sequence's last
    tokens. docs/attention.md defines the options.
    """
    queries = _f64(q).swapaxes(0, 1)  # [q_heads, tokens, dim]
    heads, tokens, dim = queries.shape
    keys = _for_each_query_head(k, heads)
    values = _for_each_query_head(v, heads)
    length = keys.shape[1]
    positions = length - tokens + np.arange(tokens) + query_offset
    distance = positions[:, None, None] - np.arange(length)  # how far each key is behind each query: [tokens, 1, keys]

    if scale is None:
        scale = dim**-0.5
    logits = (queries @ keys.swapaxes(1, 2)).swapaxes(0, 1) * scale  # [tokens, q_heads, keys]
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits = logits - _f64(alibi_slopes)[:, None] * abs(distance)

    left, right = _window_sides(window, causal)
    visible = ((left < 0) | (distance <= left)) & ((right < 0) | (-distance <= right))
    if mask is not None:
        additive = np.where(mask, 0, -np.inf) if mask.dtype == bool else _f64(mask)
        additive = additive[..., :length]
        visible = visible & (additive != -np.inf)
        logits = logits + additive

    weights, lse = _softmax(np.where(visible, logits, -np.inf), -np.inf if sinks is None else sinks)
    return (weights.swapaxes(0, 1) @ values).swapaxes(0, 1), lse


def merge_states(outputs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """Combine attention over disjoint sets of keys, weighting each output by the softmax of the LSEs."""
    weights, lse = _softmax(np.stack([_f64(part) for part in lses], axis=-1))
    return np.einsum("...s,s...d->...d", weights, np.stack([_f64(part) for part in outputs])), lse


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> np.ndarray:
    return _f64(x) @ _f64(weight).T + (0 if bias is None else _f64(bias))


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
    """Return the ids of each token's top `choices` experts, and their weights. A tie goes to the lower id."""
    ids = np.argsort(-_f64(logits), axis=-1, kind="stable")[..., :choices]
    probabilities, _ = _softmax(_f64(logits))
    weights = np.take_along_axis(probabilities, ids, axis=-1)
    if normalise:
        weights = weights / weights.sum(axis=-1, keepdims=True)
    return ids, weights


def moe(
    x: np.ndarray,
    gate: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    expert_ids: np.ndarray,
    weights: np.ndarray,
    activation: str = "silu",
) -> np.ndarray:
    """Sum each token's chosen experts' MLPs, times their weights. The matrices are [experts, out, in]."""
    result = np.zeros((*x.shape[:-1], down.shape[1]))
    for expert, (expert_gate, expert_up, expert_down) in enumerate(zip(gate, up, down, strict=True)):
        share = np.where(expert_ids == expert, _f64(weights), 0).sum(axis=-1, keepdims=True)
        result += share * mlp(x, expert_gate, expert_up, expert_down, activation)
    return result


def rms_norm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-6) -> np.ndarray:
    return _f64(x) / np.sqrt(np.mean(_f64(x) ** 2, axis=-1, keepdims=True) + eps) * _f64(weight)


def rope(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, positions: np.ndarray | None = None, *, interleaved: bool = False
) -> np.ndarray:
    """Rotate pairs of columns of `x` [tokens, heads, dim] by the angles in `cos` and `sin` [positions, pairs]."""
    result = _f64(x)
    rows = np.arange(len(result)) if positions is None else positions
    cosine = _f64(cos)[rows, None]
    sine = _f64(sin)[rows, None]
    pairs = np.arange(cosine.shape[-1])
    if interleaved:
        first, second = 2 * pairs, 2 * pairs + 1
    else:
        first, second = pairs, pairs + len(pairs)
    a, b = result[..., first], result[..., second]  # copies, as the indices are arrays
    result[..., first] = a * cosine - b * sine
    result[..., second] = b * cosine + a * sine
    return result


def add(x: ArrayLike, y: ArrayLike, scale: float = 1.0) -> np.ndarray:
    return _f64(x) + scale * _f64(y)
