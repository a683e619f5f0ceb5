"""The user's end of the worker process, in which all passes run."""

from __future__ import annotations

import atexit
import contextlib
import os
import pathlib
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import threading

import sparse_jit_passes
from sparse_jit_passes.diagnostics import Diagnostic, PassError
from sparse_jit_passes.stages import Reply, Request

TIMEOUT_VARIABLE = "SPARSE_JIT_COMPILE_TIMEOUT"
_DEFAULT_TIMEOUT_S = 120.0


class WorkerDied(PassError):
    """The worker crashed, was killed or hung. The next request starts another."""


class _Process:
    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self.owner = os.getpid()
        root = str(pathlib.Path(sparse_jit_passes.__file__).parents[1])
        path = os.pathsep.join([*filter(None, sys.path), root])
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "sparse_jit_passes.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the user's process to act on
        )

    def ask(self, request: Request) -> Reply | PassError:
        assert self.popen.stdin is not None and self.popen.stdout is not None
        timeout = float(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_S))
        try:
            pickle.dump(request, self.popen.stdin)
            self.popen.stdin.flush()
            with selectors.DefaultSelector() as selector:
                selector.register(self.popen.stdout, selectors.EVENT_READ)
                if not selector.select(timeout):
                    message = f"the compiler gave no answer in {timeout:g} s ({TIMEOUT_VARIABLE})"
                    raise WorkerDied(Diagnostic(message))
            answer: Reply | PassError = pickle.load(self.popen.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise WorkerDied(Diagnostic(self._cause_of_death())) from None
        return answer

    def _cause_of_death(self) -> str:
        status = self.popen.wait()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return f"the compiler crashed ({how})" + (f": {lines[-1][-300:]}" if lines else "")

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.popen.kill()
            self.popen.wait()
        for stream in (self.popen.stdin, self.popen.stdout, self.log):
            with contextlib.suppress(OSError):
                if stream is not None:
                    stream.close()


class Worker:
    """Starts the process when it is first needed, and again after it has died."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: _Process | None = None
        self.requests = 0

    def start(self) -> _Process:
        """Returns at once, so that the worker's imports overlap the caller's tracing."""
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
            except BaseException:  # after Ctrl-C too: its reply would answer the next request
                self.stop()
                raise
        if isinstance(answer, PassError):
            raise answer
        return answer


worker = Worker()
atexit.register(worker.stop)
