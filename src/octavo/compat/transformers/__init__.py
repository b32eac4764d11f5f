"""Runs a transformers model on Octavo."""

from octavo.compat.transformers.patching import patch

__all__ = ["patch"]
