"""A decoder's block: a mixer and a feed-forward, each on a residual branch."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from octavo.models.blocks.forward_pass import ForwardPass
from octavo.models.blocks.norm import RmsNorm
from octavo.ops.rowwise import add


class Part(Protocol):
    def __call__(self, forward: ForwardPass, x: np.ndarray) -> None:
        """Replace `x` [tokens, hidden] with the part's output. It calls nothing but ops, so it can be captured."""


class Mixer(Part, Protocol):
    """A part that mixes a sequence's tokens, and so keeps a state for each sequence."""

    def update_state(self, forward: ForwardPass, x: np.ndarray) -> None:
        """Add the tokens to that state, and compute no output."""


AnyPart = TypeVar("AnyPart", bound=Part, covariant=True)


@dataclass(frozen=True)
class Residual(Generic[AnyPart]):
    """`hidden += scale * post_norm(part(norm(hidden)))`."""

    norm: RmsNorm
    part: AnyPart
    post_norm: RmsNorm | None = None
    scale: float = 1

    def __call__(self, forward: ForwardPass) -> None:
        branch = self.norm(forward.hidden, out=forward.branch)
        self.part(forward, branch)
        if self.post_norm:
            self.post_norm(branch, out=branch)
        add(forward.hidden, branch, scale=self.scale, out=forward.hidden)


@dataclass
class Block:
    mixer: Residual[Mixer]
    feed_forward: Residual[Part]

    def __call__(self, forward: ForwardPass, wanted: list[int] | None = None) -> np.ndarray:
        """Run the block, and return the `wanted` rows of its output, or all of them. It skips work for the others."""
        if wanted == []:
            self.mixer.part.update_state(forward, self.mixer.norm(forward.hidden, out=forward.branch))
            return forward.hidden[:0]
        self.mixer(forward)
        if wanted is not None:
            forward = forward.only(wanted)
        self.feed_forward(forward)
        return forward.hidden
