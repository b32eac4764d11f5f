"""The text that goes before a prompt, from files or from standard input."""

import codecs
import errno
import io
import json
import select
import sys
import unicodedata
from pathlib import Path
from typing import IO, Any

from octavo.cpu.runtime.cores import under_torchrun

MAX_CHARACTERS = 1 << 26
_MAX_BYTES = 4 * MAX_CHARACTERS
_PIPE = "standard input"


def _text_in(file: IO[Any], name: str, encoding: str | None) -> str:
    contents = file.read(_MAX_BYTES + 1)
    if len(contents) > _MAX_BYTES:
        raise ValueError(f"{name} has over {MAX_CHARACTERS:,} characters")
    advice = "name its encoding with --encoding, such as cp1252 or utf-16-le"
    if isinstance(contents, bytes):
        # Three bytes hold a byte-order mark, and are too few for the library to guess from.
        encoding = encoding or json.detect_encoding(contents[:3])
        try:
            contents = io.TextIOWrapper(io.BytesIO(contents), encoding).read()
        except UnicodeError:
            raise ValueError(f"{name} is not {encoding.upper().removesuffix('-SIG')} text; {advice}") from None
    if len(contents) > MAX_CHARACTERS:
        raise ValueError(f"{name} has over {MAX_CHARACTERS:,} characters")
    if "\0" in contents:
        raise ValueError(f"{name} has NUL bytes; if it is text, {advice}")
    # Some programs save an accent apart from its letter.
    return unicodedata.normalize("NFC", contents.removeprefix("\ufeff")).rstrip("\n")


def _piped_text(encoding: str | None) -> str:
    """Nothing, if standard input is closed or is not open for reading, as under nohup."""
    if sys.stdin is None or sys.stdin.closed:
        return ""
    try:
        if under_torchrun() and not select.select([sys.stdin], [], [], 0)[0]:
            return ""  # a launcher may leave it open for ever
        text = _text_in(getattr(sys.stdin, "buffer", sys.stdin), _PIPE, encoding)
    except OSError as error:
        if error.errno not in (None, errno.EBADF):  # any other failure would lose some of the text
            raise
        return ""
    if text.strip() and under_torchrun():
        raise ValueError("the ranks of torchrun do not share standard input; give the text with --file")
    return text


def _file_text(path: Path, encoding: str | None) -> str:
    if str(path) == "-":
        name, text = _PIPE, _piped_text(encoding)
    else:
        with path.open("rb") as file:
            name, text = str(path), _text_in(file, str(path), encoding)
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return text


def read_document(files: list[Path], encoding: str | None, may_be_piped: bool) -> str:
    """The files in order, with a blank line between them. Without files it is what is piped in, if anything."""
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}, which is not an encoding of text") from None
    if files:
        return "\n\n".join(_file_text(path, encoding) for path in files)
    is_typed = sys.stdin is not None and not sys.stdin.closed and sys.stdin.isatty()
    text = _piped_text(encoding) if may_be_piped and not is_typed else ""
    return text if text.strip() else ""
