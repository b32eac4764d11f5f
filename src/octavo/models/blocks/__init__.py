"""The parts that decoders are built from. Activations are fp32, whatever the weights' type."""

from octavo.models.blocks.attention import Attention
from octavo.models.blocks.block import Block, Residual
from octavo.models.blocks.feed_forward import DenseFeedForward, RoutedFeedForward
from octavo.models.blocks.forward_pass import ForwardPass
from octavo.models.blocks.norm import RmsNorm

__all__ = ["Attention", "Block", "DenseFeedForward", "ForwardPass", "Residual", "RmsNorm", "RoutedFeedForward"]
