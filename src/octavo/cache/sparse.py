"""Sparse: the settings of sparse decode."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from octavo.arguments import finite_number, whole_number
from octavo.cpu.sparse.launches import ANCHORS

SCOPES = "layer", "kv_head", "q_head"
_MOST_TOKENS = 1 << 40
_DEFAULT_BUDGET = 0.125
_DEFAULT_RESCORE = 2.5
_MOST_RESCORE = 1e6  # beyond this, every page is a candidate anyway
_WHOLE_NUMBER_BOUNDS = {
    "first": (0, _MOST_TOKENS),
    "local": (0, _MOST_TOKENS),
    "dense_layers": (0, _MOST_TOKENS),
    "layer_step": (1, _MOST_TOKENS),
    "token_step": (1, _MOST_TOKENS),
    "anchor_keys": (1, 1024),
    "max_queries": (1, 1024),
}


def _share(value: object, name: str) -> float:
    share = finite_number(value, name)
    if not 0 < share <= 1:
        raise ValueError(f"{name} must be a share above 0 and at most 1, not {value!r}")
    return share


@dataclass(frozen=True)
class Sparse:
    """Attend to a sequence's first pages, its latest, and as many of the most relevant as the budget leaves room for.

    The budget is a share of its pages, by default an eighth, or a count of `tokens`. docs/sparse.md has the rest.
    """

    budget: float | None = None
    _: KW_ONLY
    tokens: int | None = None
    first: int = 64  # this and `local` count tokens
    local: int = 64
    anchor: str = "blend"
    anchor_keys: int = 4
    rescore: float | None = None
    recall: bool = True
    scope: str = "kv_head"
    layer_step: int = 1
    token_step: int = 1
    dense_layers: int = 0
    shortlist: float | None = None
    max_queries: int = 1

    def __post_init__(self) -> None:
        if self.budget is not None and self.tokens is not None:
            raise ValueError("give Sparse a budget or tokens, not both")
        for name, choices in ("anchor", ANCHORS), ("scope", SCOPES):
            if getattr(self, name) not in list(choices):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        fields = vars(self)  # the class is frozen, so checked values go straight into its dictionary
        if self.tokens is None:
            fields["budget"] = _DEFAULT_BUDGET if self.budget is None else _share(self.budget, "budget")
        else:
            fields["tokens"] = whole_number(self.tokens, "tokens", 1, _MOST_TOKENS)
        if self.shortlist is not None:
            fields["shortlist"] = _share(self.shortlist, "shortlist")
        if self.rescore is not None:
            fields["rescore"] = min(finite_number(self.rescore, "rescore", 1), _MOST_RESCORE)
        for name, (least, most) in _WHOLE_NUMBER_BOUNDS.items():
            fields[name] = whole_number(fields[name], name, least, most)

    @property
    def candidates(self) -> float:
        """How many pages are scored again on their keys, for each page of the budget. 1 means no second scoring.

        By default only the anchor "blend" rescores. The others are KTransformers' anchors, which select on their own.
        """
        return self.rescore or (_DEFAULT_RESCORE if self.anchor == "blend" else 1)

    @property
    def needs_importance(self) -> bool:
        return self.anchor == "dynamic" or self.shortlist is not None

    def head_groups(self, kv_heads: int, query_heads: int) -> int:
        """How many groups of query heads each select their own pages."""
        return head_groups_in(self.scope, kv_heads, query_heads)

    def policy(self, layer: int, page_size: int, head_groups: int) -> dict[str, Any]:
        """The fields of the kernels' `Policy` record for a call in this layer."""
        selecting_layer = layer - (layer - self.dense_layers) % self.layer_step  # whose pages this layer uses
        return {
            "picks": -1,  # as many as the budget leaves room for
            "share": self.budget or 0.0,
            "pages": -(-(self.tokens or 0) // page_size),
            "first_pages": -(-self.first // page_size),
            "local_pages": -(-self.local // page_size),
            "most_queries": self.max_queries,
            "candidates": self.candidates,
            "head_groups": head_groups,
            "normalised": self.anchor == "blend",
            "recalls": bool(self.recall),
            "token_step": self.token_step,
            "slot": layer,
            "source_slot": selecting_layer,
            "may_choose": layer == selecting_layer,
        }


def head_groups_in(scope: str, kv_heads: int, query_heads: int) -> int:
    return {"layer": 1, "kv_head": kv_heads, "q_head": query_heads}[scope]


def checked_sparse(sparse: object) -> Sparse:
    if not isinstance(sparse, Sparse):
        raise TypeError(f"sparse must be an octavo.Sparse, not {type(sparse).__name__}")
    return sparse
