"""Random programs at real sizes. SPARSE_JIT_PROGRAMS=5000 is the long mode."""

import os

import pytest

import random_at_size
from helpers import in_new_process

COUNT = int(os.environ.get("SPARSE_JIT_PROGRAMS", "12")) // 2
SEED = 2 * int(os.environ.get("SPARSE_JIT_SEED", "0"))


@pytest.mark.usefixtures("checked")
def test_on_two_devices():
    assert random_at_size.run(SEED, COUNT) == set()


def test_on_one_device():
    code = f"import random_at_size; print(random_at_size.run({SEED + 1}, {COUNT}))"
    assert in_new_process(code, timeout=300 + 10 * COUNT) == "set()\n"
