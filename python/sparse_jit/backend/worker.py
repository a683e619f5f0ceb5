"""The parent's side of the worker process, in which all of MLIR's passes run."""

from __future__ import annotations

import atexit
import contextlib
import os
import pathlib
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np

import sparse_jit_passes
from sparse_jit_passes.stages import Reply, Request
from sparse_jit_passes.support.diagnostics import Diagnostic, PassError

from . import loader

TIMEOUT_VARIABLE = "SPARSE_JIT_COMPILE_TIMEOUT"
_DEFAULT_TIMEOUT_S = 120.0
_LOG_BYTES = 1 << 16  # how much of the worker's latest output is kept

_START_UP = """
import pickle, sys
sys.path += pickle.load(sys.stdin.buffer)
from sparse_jit_passes.worker import main
main()
"""


def _import_path() -> list[str]:
    """Return the folders that the worker adds to its path, after the standard library.

    They hold only what the passes import, so no module of the user's can shadow those imports.
    """
    packages = sparse_jit_passes.__file__, np.__file__
    return [*(str(pathlib.Path(each).parents[1]) for each in packages), loader.bindings_folder()]


class WorkerDied(PassError):
    """The worker crashed, was killed or hung. The next request starts another."""


class _Process:
    """One worker process. Messages use a socket as its stdin, so its output is only a log."""

    def __init__(self) -> None:
        self.owner, self._log = os.getpid(), b""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-S", "-c", _START_UP],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": "", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Only the user's process should react to Ctrl-C.
            )
        assert self.popen.stdout is not None
        self._output = self.popen.stdout
        self._socket.settimeout(_DEFAULT_TIMEOUT_S)
        with contextlib.suppress(ConnectionError):  # The first request reports why it died.
            self._socket.sendall(pickle.dumps(_import_path()))

    def ask(self, request: Request) -> Reply | PassError:
        timeout = float(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_S))
        deadline, unsent = time.monotonic() + timeout, pickle.dumps(request)
        self._socket.settimeout(timeout)
        try:
            while unsent:
                self._wait_for(selectors.EVENT_WRITE, deadline)
                unsent = unsent[self._socket.send(unsent) :]
            self._wait_for(selectors.EVENT_READ, deadline)
            with self._socket.makefile("rb") as replies:
                answer: Reply | PassError = pickle.load(replies)
        except TimeoutError:
            message = f"the compiler gave no answer in {timeout:g} s ({TIMEOUT_VARIABLE})"
            raise WorkerDied(Diagnostic(message)) from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise WorkerDied(Diagnostic(self._cause_of_death())) from None
        return answer

    def _wait_for(self, event: int, deadline: float) -> None:
        """Wait for `event` on the socket, and drain the log: a full pipe would stop the worker."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, event)
            selector.register(self._output, selectors.EVENT_READ)
            while (left := deadline - time.monotonic()) > 0:
                ready = [key.fileobj for key, _ in selector.select(left)]
                if self._socket in ready:
                    return
                if ready:
                    printed = os.read(self._output.fileno(), _LOG_BYTES)
                    self._log = (self._log + printed)[-_LOG_BYTES:]
        raise TimeoutError

    def _cause_of_death(self) -> str:
        log, status = self._log + self._output.read(), self.popen.wait()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        lines = log.decode(errors="replace").strip().splitlines()
        return f"the compiler crashed ({how})" + (f": {lines[-1][-300:]}" if lines else "")

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.popen.kill()
            self.popen.wait()
        self._socket.close()
        self._output.close()


class Worker:
    """A handle that starts the worker process when it is first needed, and again if it dies."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: _Process | None = None
        self.requests = 0

    def start(self) -> _Process:
        """Start the process without waiting, so that its imports overlap the caller's tracing."""
        with self._lock:
            process = self._process
            if process is None or process.owner != os.getpid() or process.popen.poll() is not None:
                self.stop()
                self._process = process = _Process()
            return process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.stop()

    def run(self, request: Request) -> Reply:
        with self._lock:
            self.requests += 1
            try:
                answer = self.start().ask(request)
            except BaseException:  # Even after Ctrl-C, a late reply would answer the next request.
                self.stop()
                raise
        if isinstance(answer, PassError):
            raise answer
        return answer


worker = Worker()
atexit.register(worker.stop)
