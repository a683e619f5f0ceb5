"""The process in which passes run, so that an abort in MLIR spares the user's process.

It answers each pickled `Request` on its standard input with a `Reply` or a `PassError`, and ends
when that input closes.
"""

import os
import pickle
import sys
import traceback

from . import pipeline
from .diagnostics import Diagnostic, PassError
from .stages import Reply


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a pass prints must not land among the replies
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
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
        except BrokenPipeError:
            os._exit(0)


if __name__ == "__main__":
    main()
