"""A model's shape, and the fields of config.json that every family reads in the same way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.arguments import finite_number, whole_number
from octavo.cpu.kv.pages import MAX_HEAD_DIM
from octavo.cpu.linear.experts import MAX_EXPERTS
from octavo.models.rope import Rope, parse_rope
from octavo.models.settings import Settings, supported

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
MAX_LAYERS = 4096
_MAX_SIZE = 1 << 30
FULL, SLIDING = "full_attention", "sliding_attention"  # the two values in `layer_types`


class Experts(NamedTuple):
    total: int
    top_k: int  # how many each token uses
    intermediate: int
    layers: frozenset[int]  # that have experts; the others have a dense MLP
    normalise: bool = True  # whether the chosen experts' weights are scaled to add up to one


@dataclass(frozen=True, eq=False)
class Config:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    activation: str
    tied_embeddings: bool
    windows: tuple[int | None, ...]  # for each layer
    ropes: tuple[Rope, ...]  # a second one is for the layers that have a window
    experts: Experts | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None  # or None for 1 / sqrt(head_dim)
    attention_softcap: float | None = None
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_divisor: float = 1
    logit_softcap: float | None = None

    def rope_number(self, layer: int) -> int:
        """Which of `ropes` a layer uses."""
        return len(self.ropes) - 1 if self.windows[layer] else 0


def size(fields: Settings, name: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
    return whole_number(fields.get(name, default), name, 1, most)


def positive(fields: Settings, name: str, default: float | None = None) -> float:
    return finite_number(fields.get(name, default), name, 1e-9)


def attention_biases(fields: Settings) -> dict[str, Any]:
    """`attention_bias` gives all four of attention's projections one."""
    return dict.fromkeys(["qkv_bias", "output_bias"], bool(fields.get("attention_bias")))


def read_experts(fields: Settings, config: Config) -> Experts:
    """Experts of the dense size in every layer."""
    count = size(fields, "num_local_experts", most=MAX_EXPERTS)
    has_window = fields.get("sliding_window") and fields.get("use_sliding_window", True)
    if has_window and FULL in fields.get("layer_types", ()):  # transformers gives these families' layers one mask
        raise ValueError(f"layer_types has {FULL}, but in this family a sliding_window applies to every layer")
    top_k = size(fields, "num_experts_per_tok", most=count)
    return Experts(count, top_k, config.intermediate, frozenset(range(config.layers)))


def rope_object(value: Any, name: str) -> dict[str, Any]:
    """An object of RoPE parameters, with `type` under its newer name."""
    if not isinstance(value, dict | None):
        raise TypeError(f"{name} must be an object, not {value!r}")
    parameters = dict(value or {})
    if "type" in parameters:
        parameters.setdefault("rope_type", parameters.pop("type"))
    return parameters


def _one_rope(fields: Settings) -> list[dict[str, Any]]:
    parameters = rope_object(fields.get("rope_parameters"), "rope_parameters")
    scaling = rope_object(fields.get("rope_scaling"), "rope_scaling")  # the older field, which users still add
    if FULL in parameters or SLIDING in parameters:
        raise ValueError("rope_parameters differ by layer type, which Octavo supports only for Gemma 3")
    if scaling:  # it replaces the way of scaling, and leaves the rest
        parameters = {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    parameters = {"rope_theta": fields.get("rope_theta")} | parameters | scaling
    if original := fields.get("original_max_position_embeddings"):  # transformers lets the outer field win
        parameters["original_max_position_embeddings"] = original
    return [parameters]


def _windows(
    fields: Settings, layers: int, context: int, is_windowed: Callable[[int], bool] | None
) -> tuple[int | None, ...]:
    window, kinds = fields.get("sliding_window"), fields.get("layer_types")
    if fields.get("use_sliding_window", True) and window is not None:
        window = whole_number(window, "sliding_window", 1 if is_windowed else 0)
    else:
        window = None
    if not is_windowed:
        # transformers' cache would apply the window to generated tokens, and its mask would not apply it to prompts.
        if window and kinds is None and window < context:
            raise ValueError("it has a sliding_window, which its model_type does not define; set that to null")
        window = None
    if kinds is None:
        kinds = [SLIDING if window and is_windowed and is_windowed(layer) else FULL for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ValueError(f"layer_types must be a list of {layers:,} names")
    choices = [FULL, SLIDING] if window else [FULL]
    return tuple(window if supported("one of layer_types", kind, choices) == SLIDING else None for kind in kinds)


def read_config(
    fields: Settings,
    *,
    is_windowed: Callable[[int], bool] | None = None,
    rope_parameters: Callable[[Settings], list[dict[str, Any]]] = _one_rope,
    activation_field: str = "hidden_act",
    default_activation: str = "silu",
) -> Config:
    """Read the sizes, windows and RoPE.

    `is_windowed` is for a family with sliding windows, and says which layers have one if `layer_types` does not.
    """
    layers = size(fields, "num_hidden_layers", most=MAX_LAYERS)
    hidden = size(fields, "hidden_size")
    heads = size(fields, "num_attention_heads")
    kv_heads = size(fields, "num_key_value_heads", heads)
    head_dim = size(fields, "head_dim", hidden // heads, MAX_HEAD_DIM)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim must be even")
    fields.expect("partial_rotary_factor", 1)
    fields.expect("rotary_dim", head_dim)
    context = size(fields, "max_position_embeddings", 2048)
    ropes = [parse_rope(Settings(each, "the RoPE parameter "), head_dim, context) for each in rope_parameters(fields)]
    context = max(context, min(ropes[0].context, _MAX_SIZE))
    activation = supported(activation_field, fields.get(activation_field, default_activation), ACTIVATIONS)
    return Config(
        layers=layers,
        hidden=hidden,
        intermediate=size(fields, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=size(fields, "vocab_size"),
        context=context,
        norm_eps=finite_number(fields.get("rms_norm_eps", 1e-6), "rms_norm_eps", 0),
        activation=ACTIVATIONS[activation],
        tied_embeddings=bool(fields.get("tie_word_embeddings")),
        windows=_windows(fields, layers, context, is_windowed),
        ropes=tuple(ropes),
    )
