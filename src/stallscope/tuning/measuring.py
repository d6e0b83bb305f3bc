"""Has the worker measure what the journal lacks, and records what becomes of it."""

import time
from collections.abc import Sequence
from typing import Protocol, TypeVar

from stallscope.errors import InputError
from stallscope.run.tuning import Config, DenseTiming, LayerTiming, Screening, Size
from stallscope.tuning.configs import key_of
from stallscope.tuning.dense import Matrix
from stallscope.tuning.journal import Journal
from stallscope.tuning.supervisor import WorkerLost
from stallscope.tuning.worker.compiling import PATIENCE_S
from stallscope.tuning.worker.protocol import (
    Check,
    Compare,
    Compile,
    Describe,
    Outcome,
    Request,
    Screen,
    TimeDense,
)
from stallscope.units import counted

T = TypeVar("T")
# Tokens, a projection, and a configuration for it.
Job = tuple[int, str, Config]

_SCREEN_S, _COMPARE_S = 30.0, 300.0
# What is compiled is timed, if that is quick.
_GRACE_S = 15.0


class Asked(Protocol):
    def ask(self, request: Request, kind: type[T], patience_s: float) -> T: ...


class Measurer:
    def __init__(self, worker: Asked, journal: Journal) -> None:
        self._worker, self.journal = worker, journal

    @property
    def devices(self) -> int:
        return 1

    def scale(self, tokens: int, part: str) -> float:
        """What turns this device's times into those of the journal."""
        return 1.0

    def describe(self, sizes: Sequence[int]) -> None:
        new = [tokens for tokens in sizes if tokens not in self.journal.sizes]
        self._compile([(tokens, {}) for tokens in new])
        for tokens in new:
            try:
                self.journal.add(self._worker.ask(Describe(tokens), Size, _COMPARE_S))
            except WorkerLost as lost:
                raise InputError(
                    f"the engine's default fails at {counted(tokens, 'token')}; {lost}"
                ) from None

    def screen(self, jobs: Sequence[Job], deadline: float) -> bool:
        """Whether all were done in time. Each worker that dies takes long to replace."""
        built = self._compile([(tokens, config) for tokens, _, config in jobs])
        for (tokens, part, config), outcome in zip(jobs, built, strict=True):
            if time.monotonic() > deadline + _GRACE_S:
                return False
            scale = self.scale(tokens, part)
            if not outcome.fault:
                best_us = next((us for us, _ in self.journal.ranked(tokens, part)), None)
                outcome = self._outcome(Screen(tokens, part, config, best_us and best_us / scale))
            us = outcome.us and outcome.us * scale
            self.journal.add(Screening(tokens, part, config, us, outcome.fault, outcome.detail))
        return True

    def compare(self, entries: dict[int, list[Config]]) -> None:
        """The default runs against the configurations of each size, once they have passed."""
        timings = self.journal.layer_timings
        jobs = {
            (tokens, key_of(config)): (tokens, config)
            for tokens, configs in entries.items()
            for config in ({}, *configs)
            if key_of(config) not in timings.get(tokens, {})
        }
        passed: dict[int, list[tuple[Config, Outcome]]] = {}
        built = self._compile(list(jobs.values()))
        for (tokens, config), outcome in zip(jobs.values(), built, strict=True):
            outcome = outcome if outcome.fault else self._outcome(Check(tokens, config))
            if outcome.fault:
                self.journal.add(
                    LayerTiming(tokens, config, (), (), None, outcome.fault, outcome.detail)
                )
            else:
                passed.setdefault(tokens, []).append((config, outcome))
        for tokens, checked in passed.items():
            self._time(tokens, checked)

    def time_dense(self, matrix: Matrix, tokens: int) -> bool:
        """False if the worker was lost over it."""
        if tokens in self.journal.dense.get(str(matrix), {}):
            return True
        try:
            for timing in self._worker.ask(
                TimeDense(tokens, matrix), list[DenseTiming], _COMPARE_S
            ):
                self.journal.add(timing)
        except WorkerLost as lost:
            config, why = {matrix.knob: None}, (lost.fault, lost.detail)
            self.journal.add(DenseTiming(tokens, config, (), (), None, *why, matrix=str(matrix)))
            return False
        return True

    def _time(self, tokens: int, checked: list[tuple[Config, Outcome]]) -> None:
        configs = [{}, *(config for config, _ in checked if config)]
        try:
            rounds = self._worker.ask(Compare(tokens, configs), list[tuple[float, ...]], _COMPARE_S)
        except WorkerLost as lost:
            # Any of them may have done it.
            for config, _ in checked:
                self.journal.add(LayerTiming(tokens, config, fault=lost.fault, detail=lost.detail))
            return
        for config, outcome in checked:
            own = rounds[configs.index(config)]
            self.journal.add(LayerTiming(tokens, config, own, rounds[0], outcome.error))

    def _compile(self, jobs: list[tuple[int, Config]]) -> list[Outcome]:
        """If that fails as a whole, each is compiled when it runs, and then answers for itself."""
        try:
            patience_s = PATIENCE_S * (1 + len(jobs))
            return self._worker.ask(Compile(jobs), list[Outcome], patience_s) if jobs else []
        except WorkerLost:
            return [Outcome()] * len(jobs)

    def _outcome(self, request: Screen | Check) -> Outcome:
        try:
            return self._worker.ask(request, Outcome, _SCREEN_S)
        except WorkerLost as lost:
            return Outcome(fault=lost.fault, detail=lost.detail)
