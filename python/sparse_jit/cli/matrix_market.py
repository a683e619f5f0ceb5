"""Reading Matrix Market files as people save them. SciPy parses; this tidies the text first."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import pathlib
import re
import zlib
from typing import Any

import scipy.io
import scipy.sparse

from ..errors import ArgumentError

_DECOMPRESSORS = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_INTEGER = rb"[-+]?\d+"
_REAL = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)"
_VALUES = {b"pattern": [], b"integer": [_INTEGER], b"unsigned-integer": [_INTEGER]}
_VALUES |= {b"real": [_REAL], b"double": [_REAL], b"complex": [_REAL, _REAL]}


def read(path: str | pathlib.Path) -> Any:
    """A SciPy COO array, whether the file is in coordinate or in array form."""
    try:
        text = _plain_text(pathlib.Path(path).read_bytes())
        banner, lines = _tidied(text)
        body = b"\n".join(line for _, line in lines) + b"\n"
        try:
            if b" array " in banner and b"0" in lines[0][1].split():  # SciPy would crash on it
                return scipy.sparse.coo_array(tuple(map(int, lines[0][1].split())))
            return scipy.sparse.coo_array(
                scipy.io.mmread(io.BytesIO(banner + b"\n" + body), spmatrix=False)
            )
        except (ValueError, OverflowError) as error:
            raise ValueError(_with_own_line(str(error), lines)) from error
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise ArgumentError(f"{path}: the compressed file is damaged: {error}") from error
    except ValueError as error:
        raise ArgumentError(f"{path}: not a valid Matrix Market file: {error}") from error


def _plain_text(content: bytes) -> bytes:
    for magic, decompress in _DECOMPRESSORS.items():
        if content.startswith(magic):
            content = decompress(content)
    if content.startswith(_WIDE_MARKS):
        content = content.decode("utf-16").encode()
    content = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
    return content.replace("\N{NO-BREAK SPACE}".encode(), b" ").lower()


def _tidied(text: bytes) -> tuple[bytes, list[tuple[int, bytes]]]:
    """The banner, and the numbered lines that hold numbers."""
    numbered = [(n, line) for n, raw in enumerate(text.splitlines(), 1) if (line := raw.strip())]
    words = numbered[0][1].split() if numbered else []
    if len(words) != 5 or words[0].lstrip(b"%") != b"matrixmarket" or words[3] not in _VALUES:
        raise ValueError("it must begin like '%%MatrixMarket matrix coordinate real general'")
    lines = [(n, line) for n, raw in numbered[1:] if (line := raw.partition(b"%")[0].rstrip())]
    if not lines:
        raise ValueError("the line that gives the size is missing")
    # SciPy stops at what it cannot read, so "1,5" would silently be 1.
    fields = [_INTEGER] * 2 * (words[2] == b"coordinate") + _VALUES[words[3]]
    is_entry = re.compile(rb"\s+".join(fields)).fullmatch
    for at, (number, line) in enumerate(lines[1:], 1):
        if b"+" in line or b"d" in line:  # a leading plus, or Fortran's exponent
            line = re.sub(rb"(?<!\S)\+", b"", line.replace(b"d", b"e"))
            lines[at] = number, line
        if not is_entry(line):
            raise ValueError(
                f"line {number}, {line[:60].decode(errors='replace')!r}, should be "
                f"{len(fields)} numbers between spaces for a {words[3].decode()} matrix, with "
                "'.' as the decimal point"
            )
    return b" ".join([b"%%MatrixMarket", *words[1:]]), lines


def _with_own_line(message: str, lines: list[tuple[int, bytes]]) -> str:
    """SciPy counts the lines of the tidied text."""

    def original(match: re.Match[str]) -> str:
        at = int(match[1]) - 2
        return f"line {lines[min(at, len(lines) - 1)][0] if at >= 0 else 1}"

    return re.sub(r"Line (\d+)", original, message)
