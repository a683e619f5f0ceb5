"""Compiled kernels, kept beside JAX's compilation cache. Any fault costs only a recompile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pathlib
import platform
import struct
import tempfile

import sparse_jit_passes
from sparse_jit_passes.stages import LAUNCH_FIELDS, Reply, Request
from sparse_jit_passes.support import machine

from .. import settings
from . import loader

# A file holds a SHA-256 of its name and its body. The body is these fields and the object code.
_LAUNCH = struct.Struct(f"<{len(LAUNCH_FIELDS)}q")
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> pathlib.Path | None:
    root = settings.compilation_cache()
    if root is None or "://" in root:
        return None
    return pathlib.Path(root).expanduser() / "sparse_jit"


@functools.cache
def _compiler_identity() -> bytes:
    digest = hashlib.sha256()
    for source in sorted(pathlib.Path(sparse_jit_passes.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    cpu = platform.machine(), sorted(machine.cpu_features()), machine.host().isa
    digest.update(repr((cpu, loader.toolchain_versions())).encode())
    return digest.digest()


def _path(root: pathlib.Path, request: Request) -> pathlib.Path:
    content = repr((request.text, request.passes)).encode()
    return root / hashlib.sha256(_compiler_identity() + content).hexdigest()


def _seal(path: pathlib.Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def read(request: Request) -> Reply | None:
    if (root := folder()) is None:
        return None
    path = _path(root, request)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    body = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] != _seal(path, body):
        return None
    return Reply("", object_code=body[_LAUNCH.size :], launch=_LAUNCH.unpack_from(body))


def write(request: Request, reply: Reply) -> None:
    if (root := folder()) is None:
        return
    path, body = _path(root, request), _LAUNCH.pack(*reply.launch) + reply.object_code
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as private:
            draft = pathlib.Path(private, path.name)
            draft.write_bytes(_seal(path, body) + body)
            os.replace(draft, path)
