"""Answers requests until its input closes."""

import os
import sys
import traceback
from typing import Any

import msgspec

from stallscope.errors import InputError
from stallscope.tuning.worker.protocol import Answer, Open, Request, in_brief


def serve() -> None:
    # The engine logs to the standard output.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    bench: Any = None
    for line in sys.stdin.buffer:
        request = msgspec.json.decode(line, type=Request)
        try:
            if isinstance(request, Open):
                from stallscope.tuning.worker.opening import open_bench

                bench, opened = open_bench(request)
                answer = Answer(opened)
            else:
                answer = Answer(bench.answer(request))
        except InputError as error:
            answer = Answer(problem=str(error), refused=True)
        except Exception as error:
            traceback.print_exc()
            answer = Answer(problem=in_brief(error))
        answers.write(msgspec.json.encode(answer) + b"\n")
        if answer.problem:
            break


if __name__ == "__main__":
    serve()
    # A broken CUDA context can hang the interpreter's own exit.
    os._exit(0)
