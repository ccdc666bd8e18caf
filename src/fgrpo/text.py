"""Users' text files, read a piece at a time, so that a limit is met before memory runs out."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError, summarise

MOST_EXPANSION = 500  # times its size on disk, which a file may unpack to...
ALWAYS_UNPACKED = 2**24  # ...beyond this many characters
PIECE = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")


def pieces(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> Iterator[str]:
    """The text, with its line ends as they are. `encoding` is for a file that is not Unicode."""
    if encoding and _is_unicode(path):  # read in a code page, it would be garbled without an error
        encoding, advice = None, "The rest of the file is, so it mixes two encodings."
    line = 1
    for name, piece in _decoded(path, encoding):
        if not piece.isascii() and (bad := _UNDECODED.search(piece)):
            line += piece.count("\n", 0, bad.start())
            byte = ord(bad[0]) - 0xDC00
            raise InputError(f"{path}, line {line}: the byte {byte:#x} is not {name.upper()}. {advice}")
        line += piece.count("\n")
        yield piece


def _decoded(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    total = 0
    with reading(path), path.open("rb") as stored:
        # By content, since browsers unpack a .gz and keep its name.
        file: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        name = encoding or json.detect_encoding(file.read(4))  # tells UTF-8, -16 and -32 apart, in any text
        file.seek(0)
        text = io.TextIOWrapper(file, name, errors="surrogateescape", newline="")
        while piece := text.read(PIECE):
            if (total := total + len(piece)) > ALWAYS_UNPACKED:
                check_expansion(path, total, stored.tell())
            yield name, piece


def check_expansion(path: Path, size: int, stored: int) -> None:
    if size > MOST_EXPANSION * stored:
        raise InputError(
            f"{path} unpacks to over {MOST_EXPANSION} times its size, which is the limit. If that is "
            "meant, store it as uncompressed text."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {summarise(error)}") from None


def known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise ValueError("must name a text encoding, such as cp1252") from None
    return codecs.lookup(name).name


def _is_unicode(path: Path) -> bool:
    """By a majority of the characters beyond ASCII, since a few in a code page pass for UTF-8 by chance."""
    margin = 0
    for name, piece in _decoded(path, None):
        if name != "utf-8":
            return True
        margin += len(piece) - len(piece.encode("ascii", "ignore")) - 2 * len(_UNDECODED.findall(piece))
    return margin >= 0
