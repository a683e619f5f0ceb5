"""Order a graph by METIS's nested dissection. `dissection.h` runs this file as a program.

METIS replaces the handlers of SIGTERM and SIGABRT and reseeds `rand`, so it gets a process of its
own. The arguments are the paths of its libraries. The input and the output are 32-bit integers.
"""

import ctypes
import sys


def _read(count: int) -> ctypes.Array[ctypes.c_int32]:
    numbers = ctypes.c_int32 * count
    return numbers.from_buffer_copy(sys.stdin.buffer.read(ctypes.sizeof(numbers)))


def main() -> None:
    *_, metis = map(ctypes.CDLL, sys.argv[1:])
    size = _read(1)
    starts = _read(size[0] + 1)
    neighbours = _read(starts[-1])
    order, places = ((ctypes.c_int32 * size[0])() for _ in range(2))
    if metis.METIS_NodeND(size, starts, neighbours, None, None, order, places) == 1:
        sys.stdout.buffer.write(places)


if __name__ == "__main__":
    main()
