"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from octavo.errors import ModelError
from octavo.interrupts import import_whole


def _hub() -> Any:
    import_whole("huggingface_hub.file_download")  # the package loads its parts only as they are used
    return import_whole("huggingface_hub")


def _refusal(what: str, error: Exception) -> ModelError:
    return ModelError(f"{what}: {' '.join(str(error).split())}")


def find_gguf(model: str | os.PathLike) -> Path | None:
    """A file, or `owner/repository/file.gguf` on the hub. None if the model is neither."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a hub name, a folder or a GGUF file, not {type(model).__name__}")
    name = os.fspath(model)
    if os.path.isfile(path := os.path.expanduser(name)):
        if path.endswith((".safetensors", ".json")):
            raise ModelError(f"{name} is a file; give the folder that holds config.json and the safetensors")
        return Path(path)
    if os.path.isdir(path) or not name.lower().endswith(".gguf"):
        return None
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.count("/") < 2:
        raise ModelError(f"there is no file {name}; one on the hub is named as owner/repository/file.gguf")
    hub = _hub()
    owner, repository, file = name.split("/", 2)
    try:
        return Path(hub.hf_hub_download(f"{owner}/{repository}", file))
    except Exception as error:  # the hub, its HTTP client and the disk each have errors of their own
        raise _refusal(f"{name!r} is not a file, and the hub did not give it", error) from error


class Source:
    """A folder, if one has this name, or else a hub repository. Files are downloaded when they are asked for."""

    def __init__(self, model: str | os.PathLike) -> None:
        self.name = os.fspath(model)
        folder = os.path.expanduser(self.name)
        self._folder = Path(folder).absolute() if os.path.isdir(folder) else None
        self._commit: str | None = None
        if not self._folder and (not isinstance(model, str) or self.name.startswith((".", "/", "~"))):
            raise ModelError(f"there is no folder {self.name}")
        # The other files come from the same commit, which also spares a request for each one that is cached.
        self._on_disk = self.path("config.json").parent
        self._commit = self._on_disk.name

    @property
    def is_folder(self) -> bool:
        return self._folder is not None

    def is_on_disk(self, file: str) -> bool:
        """Whether the file can be read without a request."""
        return os.path.isfile(self._on_disk / file)

    def find(self, file: str) -> Path | None:
        """The file, or None if the model is known not to have it. Failing to find out is an error."""
        if Path(file).name != file:
            raise ModelError(f"{self.name} names a file outside its folder: {file!r}")
        if not self._folder:
            return self._download(file)
        # A link that leads nowhere is a file that has been lost, and reading it will say so.
        return self._folder / file if os.path.lexists(self._folder / file) else None

    def path(self, file: str) -> Path:
        if found := self.find(file):
            return found
        raise ModelError(f"{self.name} has no {file}")

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {file} of {self.name}: {error}") from error

    def settings(self, file: str) -> dict[str, Any]:
        """The contents of a JSON file, or nothing if there is no such file."""
        try:
            contents = json.loads(self.text(file)) if self.find(file) else {}
        except json.JSONDecodeError as error:
            raise ModelError(f"{file} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(contents, dict):
            raise ModelError(f"{file} of {self.name} must hold a JSON object")
        return contents

    def _download(self, file: str) -> Path | None:
        hub = _hub()
        if self._commit and (known := hub.try_to_load_from_cache(self.name, file, revision=self._commit)):
            return Path(known) if isinstance(known, str) else None
        if self._commit and self._is_unlisted(hub, file):
            return None
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self._commit))
        except Exception as error:  # the hub, its HTTP client and the disk each have errors of their own
            if self._commit and isinstance(error, hub.errors.RemoteEntryNotFoundError):  # a 404
                return None
            raise _refusal(f"{self.name!r} is not a folder, and the hub did not give its {file}", error) from error

    def _is_unlisted(self, hub: Any, file: str) -> bool:
        """Downloading a whole repository leaves a list of its files, which shows offline that it has no others."""
        if not hasattr(hub, "get_cached_repo_tree"):  # older releases keep no such list
            return False
        try:
            listing = hub.get_cached_repo_tree(self.name, revision=self._commit)
        except hub.errors.CachedRepoTreeNotFoundError:
            return False
        return all(entry.path != file for entry in listing)
