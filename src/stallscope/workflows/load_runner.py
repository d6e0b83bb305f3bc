"""Runs the phases of a load on a thread of their own, and keeps the run on disk meanwhile."""

import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Engine
from stallscope.engines.knobs import UNIFIED_TOKENS
from stallscope.load.background import Background
from stallscope.load.driver import Driver
from stallscope.load.fitting import Room
from stallscope.load.plan import Plan
from stallscope.load.tally import Tally
from stallscope.load.workers import Assignment, run_in_workers
from stallscope.run.manifest import Manifest, Stage
from stallscope.run.reader import read_run
from stallscope.run.tables import Emit
from stallscope.run.writer import RunWriter
from stallscope.workflows.live_stats import LiveStats

_FLUSH_EVERY_S = 1.0

# Called when the load begins, and then about once a second, with the numbers of requests that
# have succeeded and failed.
Progress = Callable[[int, int], None]
# Sends a stage from worker processes, and updates the tally meanwhile.
SendInWorkers = Callable[[Assignment, Tally], Coroutine[Any, Any, None]]


class LoadRunner:
    def __init__(
        self,
        address: Address,
        engine: Engine,
        plan: Plan,
        writer: RunWriter,
        tally: Tally,
        progress: Progress | None,
        emit: Emit,
        send_in_workers: SendInWorkers | None = None,
    ) -> None:
        self.tally = tally
        self.plan, self._writer, self._progress = plan, writer, progress
        self._begun = False
        self.load_s = 0.0
        self._live_stats = progress if isinstance(progress, LiveStats) else None
        self._emit = self.with_live_stats(emit)
        if send_in_workers is None and plan.workload.workers > 1:
            send_in_workers = partial(run_in_workers, emit=self._emit)
        self._send_in_workers = send_in_workers
        self.driver = Driver(address, engine, plan, self._emit, tally)
        self._assignment = partial(Assignment, address, engine.name, plan)

    @property
    def stopped(self) -> bool:
        return self.tally.server_gone or self.tally.worker_lost or self._writer.error is not None

    def with_live_stats(self, emit: Emit) -> Emit:
        return self._live_stats.tap(emit) if self._live_stats else emit

    def show_phase(self, doing: str, stage: Stage | None = None) -> None:
        if self._live_stats:
            self._live_stats.begin(doing, stage)
            self._report()

    def warm_up(self) -> None:
        for source in self.plan.sources:
            for match in source.matches:
                self._emit(match)
        self.show_phase("Warming up" if self.plan.workload.warmup else "Starting the load")
        self.run(self.driver.warm_up)

    def run_stages(self) -> None:
        workload, self._begun = self.plan.workload, True
        self._report()
        stages = self._search() if workload.find_max_rate else iter(workload.stages)
        total = "" if workload.find_max_rate else f" of {len(workload.stages)}"
        started_s = time.monotonic()
        for number, stage in enumerate(stages):
            self.show_phase(f"Stage {number + 1}{total}", stage)
            if workload.fitting:
                self.run(self.driver.run_fitting, _room(self._writer.manifest), stage.duration_s)
            elif self._send_in_workers:
                self.run(self._send_in_workers, self._assignment(number, stage), self.tally)
            else:
                self.run(self.driver.run_stage, number, stage)
        self.load_s = time.monotonic() - started_s
        self.show_phase("Taking the last readings")
        self.run(self.driver.check_server)

    def _search(self) -> Iterator[Stage]:
        workload = self.plan.workload
        while True:
            yield workload.stages[-1]
            self._writer.flush()
            if self.stopped or not self.tally.ok:
                return
            from stallscope.workflows.simulated.max_rate import next_stage

            self.show_phase("Predicting the next rate")
            if (stage := next_stage(read_run(self._writer.path), self.plan)) is None:
                return
            workload = msgspec.structs.replace(workload, stages=(*workload.stages, stage))
            self._writer.amend(workload=workload)

    def run(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        """One phase of the `driver`."""
        self._writer.flush()
        if self.stopped:
            return
        with Background(partial(work, *arguments)) as phase:
            while not self._writer.error and not phase.wait(_FLUSH_EVERY_S):
                self._writer.flush()
                self._report()

    def _report(self) -> None:
        if self._progress and (self._begun or self._live_stats):
            self._progress(self.tally.ok, self.tally.failed)


def _room(manifest: Manifest) -> Room:
    from stallscope.signals.settings import number_in, tokens_in_blocks

    server = manifest.server
    settings = server.settings | {setting.name: setting.in_effect for setting in server.in_effect}
    context_tokens = server.context_tokens or number_in(settings, "context_per_slot")
    kv_tokens, pool = number_in(settings, "kv_tokens"), tokens_in_blocks(settings)
    kv_tokens = kv_tokens or number_in(engine_named(server.engine).implied(server), UNIFIED_TOKENS)
    if pool and manifest.model and (groups := manifest.model.window_groups):
        # A request that is shorter than the sliding windows has its tokens in every group.
        kv_tokens = min(kv_tokens, int(pool / sum(groups.values())))
    return Room(server.slots, kv_tokens or None, context_tokens or None)
