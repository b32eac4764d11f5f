"""Octavo's own errors. Bad arguments raise the built-in `ValueError` and `TypeError`."""


class OctavoError(Exception):
    """The base of Octavo's errors."""


class CacheFull(OctavoError):
    """The cache has too few free pages."""


class UnknownSequence(OctavoError, ValueError):
    """The sequence was freed, or belongs to another cache."""


class StaleStep(OctavoError, ValueError):
    """One of the step's sequences has changed since the step was made."""


class UnwrittenTokens(OctavoError, ValueError):
    """Tokens were reserved, and used before their keys and values were written."""


class BadCacheFile(OctavoError, ValueError):
    """A saved sequence is damaged, or does not suit this cache, model or version."""


class RankError(OctavoError):
    """Another process of a sharded cache has died, has failed, or has made other calls."""


class ModelError(OctavoError, ValueError):
    """A model is missing, damaged or not supported."""
