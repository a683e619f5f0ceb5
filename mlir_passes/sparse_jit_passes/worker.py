"""The process in which passes run, so that an abort in MLIR spares the user's process.

Standard input is a socket. The worker answers each pickled `Request` there with a `Reply` or a
`PassError`, and ends when the socket closes.
"""

import os
import pickle
import sys
import traceback

from . import pipeline
from .stages import Reply
from .support.diagnostics import Diagnostic, PassError


def main() -> None:
    replies = os.fdopen(os.dup(0), "wb")
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except (EOFError, ConnectionError):
            os._exit(0)
        answer: Reply | PassError
        try:
            answer = pipeline.serve(request)
        except PassError as error:
            answer = error
        except Exception as error:
            reason = "".join(traceback.format_exception_only(error)).strip()
            frame = traceback.extract_tb(error.__traceback__)[-1]
            answer = PassError(Diagnostic(f"a pass failed in {frame.name}: {reason}"))
        try:
            pickle.dump(answer, replies)
            replies.flush()
        except ConnectionError:
            os._exit(0)
