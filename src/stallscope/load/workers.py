"""Spreads a stage over several processes, which follow one schedule on the host's clock.

A worker reads its assignment and then the start time from stdin, and writes reports to stdout. It
stops when stdin closes, so none outlives the recorder.
"""

import asyncio
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, cast

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.catalogue import engine_named
from stallscope.load.background import Background
from stallscope.load.driver import Driver, WorkerShare
from stallscope.load.plan import Plan
from stallscope.load.tally import Tally
from stallscope.run.catalogue import TABLES
from stallscope.run.clock import now_ns
from stallscope.run.manifest import Stage
from stallscope.run.row_buffer import RowBuffer
from stallscope.run.tables import Emit, Row

_REPORT_EVERY_S = 0.2
# Time for each worker to open its connections.
_HEAD_START_NS = 150_000_000
_DECODERS = {table: msgspec.msgpack.Decoder(list[table]) for table in TABLES}  # type: ignore[valid-type]


@dataclass(frozen=True)
class Assignment:
    address: Address
    engine: str
    plan: Plan
    number: int
    stage: Stage

    @property
    def workers(self) -> int:
        return min(self.plan.workload.workers, self.stage.concurrency or sys.maxsize)


@dataclass(frozen=True)
class _Report:
    rows: dict[type[Row], bytes]
    tally: Tally
    last: bool


async def run_in_workers(assignment: Assignment, tally: Tally, emit: Emit) -> None:
    count = assignment.workers
    # A copy of the address, without the TLS context that it may have made.
    assignment = dataclasses.replace(assignment, address=dataclasses.replace(assignment.address))
    before, latest = dataclasses.replace(tally), [Tally() for _ in range(count)]
    ready, lock = threading.Barrier(count), threading.Lock()
    start_ns: list[int] = []

    def follow(worker: int, commands: IO[bytes], reports: IO[bytes]) -> None:
        try:
            _write(commands, (assignment, WorkerShare(worker, count), before.next_request))
            pickle.load(reports)
            ready.wait()
            start_ns.append(now_ns() + _HEAD_START_NS)
            _write(commands, start_ns[0])
            last = False
            while not last:
                report: _Report = pickle.load(reports)
                for table, packed in report.rows.items():
                    for row in _DECODERS[table].decode(packed):
                        emit(row)
                with lock:
                    latest[worker], last = report.tally, report.last
                    tally.add_up(before, latest)
        except (
            EOFError,
            OSError,
            ValueError,
            pickle.UnpicklingError,
            threading.BrokenBarrierError,
        ):
            ready.abort()
            tally.worker_lost = True

    with ExitStack() as processes, ThreadPoolExecutor(count) as threads, ExitStack() as inputs:
        following = []
        for worker in range(count):
            process = processes.enter_context(_start())
            commands, reports = cast(tuple[IO[bytes], IO[bytes]], (process.stdin, process.stdout))
            inputs.callback(_close, commands)
            following.append(asyncio.wrap_future(threads.submit(follow, worker, commands, reports)))
        await asyncio.gather(*following)


def _start() -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C reaches the recorder alone.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _write(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _close(stream: IO[bytes]) -> None:
    with suppress(OSError):
        stream.close()


def serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        _work()


def _work() -> None:
    commands, reports = sys.stdin.buffer, sys.stdout.buffer
    job, share, first_request = pickle.load(commands)
    rows = RowBuffer()
    tally = Tally(next_request=first_request)
    driver = Driver(job.address, engine_named(job.engine), job.plan, rows.emit, tally, share)
    _write(reports, "ready")
    start_ns = pickle.load(commands)
    stdin_closed = threading.Thread(target=os.read, args=(commands.fileno(), 1), daemon=True)
    stdin_closed.start()

    def report(last: bool) -> None:
        packed = {table: msgspec.msgpack.encode(some) for table, some in rows.drain().items()}
        tally.workers_ns = time.process_time_ns()
        _write(reports, _Report(packed, tally, last))

    with Background(lambda: driver.run_stage(job.number, job.stage, start_ns)) as stage:
        while not stage.wait(_REPORT_EVERY_S) and stdin_closed.is_alive():
            report(last=False)
    report(last=True)
