"""A model's settings, with a record of which ones the loader has consumed."""

from collections.abc import Iterable, Mapping
from typing import Any


def supported(name: str, value: Any, choices: Iterable[Any]) -> Any:
    """Return `value` if it is one of `choices`, and otherwise refuse it by name."""
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but Octavo supports only {', '.join(map(repr, choices))}")
    return value


class Settings:
    """The fields of a config.json, or the keys of a GGUF file. A null value counts as absent.

    A loader reads what it honours, and then looks at what is `unread`, so that nothing is dropped by oversight.
    `prefix` goes before a name in messages.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self.prefix = prefix
        self.names_read: set[str] = set()

    @classmethod
    def under(cls, prefix: str, values: Mapping[str, Any]) -> "Settings":
        """The settings whose names start with `prefix`, named without it."""
        own = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
        return cls(own, prefix)

    def get(self, name: str, default: Any = None) -> Any:
        self.names_read.add(name)
        return self._values.get(name, default)

    def require(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise ValueError(f"it has no {self.prefix}{name}")
        return value

    def uniform_size(self, name: str, default: int | None = None) -> int:
        """A whole number that a GGUF file may give once, or once for each layer."""
        value = self.require(name) if default is None else self.get(name, default)
        each = value if isinstance(value, list) else [value]
        if not each or not all(type(number) is int for number in each):
            raise ValueError(f"{self.prefix}{name} must be a whole number, not {value!r}")
        if len(set(each)) > 1:
            raise ValueError(f"{self.prefix}{name} differs between layers, but Octavo needs them all alike")
        return each[0]

    def expect(self, name: str, *harmless: Any) -> None:
        """Refuse a setting that Octavo does not implement, unless it is absent or has a value that changes nothing."""
        supported(self.prefix + name, self.get(name, harmless[0]), harmless)

    def ignore(self, names: Iterable[str]) -> None:
        self.names_read.update(names)

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if name not in self.names_read}

    def refuse_unread(self) -> None:
        if unread := self.unread():
            raise ValueError(f"it has {self.prefix}{min(unread)}, which Octavo does not support")
