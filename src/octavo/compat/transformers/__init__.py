"""Runs a transformers model's attention and KV cache on Octavo, on the device where the model is."""

from octavo.compat.transformers.patching import patch

__all__ = ["patch"]
