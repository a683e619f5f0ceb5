"""Read Matrix Market files, including those that people have edited by hand.

SciPy does the parsing, but it skips what it cannot read and trusts the header. So the text is
checked and tidied first, a block at a time. Tidying does not change the numbers of the lines.
"""

from __future__ import annotations

import io
import json
import lzma
import pathlib
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np
import scipy.io
import scipy.sparse
import xopen

from ..errors import ArgumentError

_BLOCK = 1 << 18  # A block of this many characters stays in the cache while it is checked.
_INTEGER = r"[-+]?\d+"
_REAL = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)"
_VALUES = {"pattern": [], "integer": [_INTEGER], "unsigned-integer": [_INTEGER]}
_VALUES |= {"real": [_REAL], "double": [_REAL], "complex": [_REAL, _REAL]}


class _Header(NamedTuple):
    form: str
    field: str
    symmetry: str
    size: list[int]
    line: int  # the number of the line that gives the size

    @property
    def columns(self) -> list[str]:
        """Return a regular expression for each number in an entry."""
        return [_INTEGER] * 2 * (self.form == "coordinate") + _VALUES[self.field]

    @property
    def entries(self) -> int:
        """Return the number of entries that must follow the header."""
        height, width = self.size[:2]
        if self.form == "coordinate" or self.symmetry == "general":
            return self.size[2] if self.form == "coordinate" else height * width
        return height * (height + (-1 if self.symmetry == "skew-symmetric" else 1)) // 2


def read(path: str | pathlib.Path) -> Any:
    """Read a file in coordinate or in array form as a SciPy COO array."""
    try:
        with xopen.xopen(path, "rb", threads=0) as file:
            buffered = io.BufferedReader(file)  # type: ignore[type-var]
            encoding = json.detect_encoding(buffered.peek(4))
            return _parse(io.TextIOWrapper(buffered, encoding, errors="replace"))
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise ArgumentError(f"{path}: the compressed file is damaged: {error}") from error
    except (ValueError, OverflowError) as error:
        reason = str(error).replace("Line ", "line ")
        raise ArgumentError(f"{path}: not a valid Matrix Market file: {reason}") from error


def _parse(text: TextIO) -> Any:
    header = _header(text)
    stream = _Stream(_checked_blocks(text, header))
    try:
        if not header.entries:  # SciPy would crash on an array without elements.
            return scipy.sparse.coo_array(tuple(header.size[:2]))
        matrix = scipy.sparse.coo_array(scipy.io.mmread(stream, spmatrix=False))
    finally:
        stream.finish()  # An error here is the cause of any in SciPy, even a lack of memory.
    if header.form == "coordinate" and header.symmetry != "general":
        _check_one_triangle(matrix.row[: header.entries], matrix.col[: header.entries], header)
    return matrix


class _Stream:
    """A file that reads from an iterator of blocks.

    An error ends the file and is raised later by `finish`, since it must not unwind through SciPy's
    threads.
    """

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._error: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            return next(self._blocks, b"")
        except Exception as error:
            self._error = error
            return b""

    def finish(self) -> None:
        while self.read():
            pass
        if self._error:
            raise self._error


def _checked_blocks(text: TextIO, header: _Header) -> Iterator[bytes]:
    banner, size = " ".join(header[:3]), " ".join(map(str, header.size))
    yield "\n".join(
        [f"%%MatrixMarket matrix {banner}", *"%" * (header.line - 2), size, ""]
    ).encode()
    line, count = header.line, 0
    while block := text.read(_BLOCK) + text.readline():
        content = block.encode()
        if (entries := _count_if_clean(content, header)) is None:
            content, entries = _tidied(block, header, line + 1)
            line += content.count(b"\n")
        else:
            line += entries
        count += entries
        yield content
    if count != header.entries:
        advice = "It is cut short, or that line" if count < header.entries else "That line"
        raise ValueError(
            f"line {header.line} calls for {header.entries:,} entries, and {count:,} follow. "
            f"{advice} or the word '{header.symmetry}' is wrong"
        )


def _header(text: TextIO) -> _Header:
    lines = ((n, line.lower()) for n, line in enumerate(iter(text.readline, ""), 1) if line.strip())
    words = next(lines, (0, ""))[1].lstrip().lstrip("%").split()
    if len(words) != 5 or words[:2] != ["matrixmarket", "matrix"] or words[3] not in _VALUES:
        raise ValueError("it must begin like '%%MatrixMarket matrix coordinate real general'")
    contents = ((n, line.partition("%")[0].split()) for n, line in lines)
    line, size = next((each for each in contents if each[1]), (0, []))
    if not size:
        raise ValueError("the line that gives the size is missing")
    wanted = "rows, columns and entries" if words[2] == "coordinate" else "rows and columns"
    if len(size) != 2 + (words[2] == "coordinate") or not all(
        x.lstrip("+").isdecimal() for x in size
    ):
        raise ValueError(f"line {line} should give the numbers of {wanted}")
    header = _Header(words[2], words[3], words[4], list(map(int, size)), line)
    if header.symmetry != "general" and header.size[0] != header.size[1]:
        raise ValueError(f"a {header.symmetry} matrix must be square, unlike that of line {line}")
    return header


def _count_if_clean(content: bytes, header: _Header) -> int | None:
    """Return the number of lines if each is an entry as programs write them, or else None.

    A regular expression would take ten times as long as SciPy's parsing. So all lines are matched
    at once, in integers with a bit for each byte. `at` has one bit set in each line, as a cursor.
    """
    codes = np.frombuffer(content, np.uint8)

    def where(test: Any) -> int:
        return int.from_bytes(np.packbits(test, bitorder="little").data, "little")

    digit, exponent = where(codes - np.uint8(ord("0")) < 10), where(codes | 32 == ord("e"))
    minus, dot, newline = (where(codes == code) for code in b"-.\n")
    blank = where((codes == ord(" ")) | (codes == ord("\t")))
    sign = minus | where(codes == ord("+")) if exponent else 0

    def past_digits(at: int) -> int:
        carried = (at & digit) + digit  # The carry runs to the end of the digits.
        return carried ^ carried & digit

    def past_any(at: int, marks: int) -> int:
        return at + (at & marks)

    at = newline << 1 | 1
    for number, column in enumerate(header.columns):
        at = (at & blank) << 1 if number else at
        at = past_digits(past_any(at, minus) if column == header.columns[-1] else at)
        if column == _REAL:
            fraction = at & dot
            at = at ^ fraction | past_digits(fraction << 1)
            power = at & exponent
            at = at ^ power | past_digits(past_any(power << 1, sign))
    return newline.bit_count() if at == newline and content.endswith(b"\n") else None


def _tidied(block: str, header: _Header, first_line: int) -> tuple[bytes, int]:
    """Return the block in a form that SciPy reads, with comments blanked, and its entry count."""
    is_entry = re.compile(" ".join(header.columns), re.ASCII).fullmatch
    lines = []
    for number, raw in enumerate(block.removesuffix("\n").split("\n"), first_line):
        numbers = raw.partition("%")[0].rstrip("\x1a").lower().replace("d", "e").split()
        line = " ".join(numbers)
        if line and not is_entry(line):
            raise ValueError(
                f"line {number}, {raw.strip()[:60]!r}, should be {len(header.columns)} numbers "
                f"between spaces for a {header.field} matrix, with '.' as the decimal point"
            )
        lines.append(line.replace(" +", " ").removeprefix("+"))
    return "\n".join([*lines, ""]).encode(), sum(map(bool, lines))


def _check_one_triangle(rows: Any, columns: Any, header: _Header) -> None:
    """Refuse a file that lists both an entry and its mirror image, as each would count twice."""
    below, above = rows > columns, rows < columns
    if not below.any() or not above.any():
        return
    lower, mirrored = rows[below] + 1j * columns[below], columns[above] + 1j * rows[above]
    if len(both := np.intersect1d(lower, mirrored)):
        row, column = int(both[0].real) + 1, int(both[0].imag) + 1
        raise ValueError(
            f"it is called {header.symmetry}, but lists both triangles: ({row}, {column}) and "
            f"({column}, {row}). Write 'general' in its first line, or keep one triangle"
        )
