"""Screens tiles on several like GPUs at once. The first alone describes sizes and times layers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from stallscope.errors import InputError
from stallscope.tuning.configs import key_of
from stallscope.tuning.journal import Journal
from stallscope.tuning.measuring import Asked, Job, Measurer
from stallscope.tuning.ranges import DEFAULT
from stallscope.tuning.worker.protocol import Screen


class _OtherGpu(Measurer):
    """Two GPUs of a kind differ by more than two tiles do, so it times the default too."""

    def __init__(self, worker: Asked, journal: Journal) -> None:
        super().__init__(worker, journal)
        self._scales: dict[tuple[int, str], float] = {}

    def scale(self, tokens: int, part: str) -> float:
        if (tokens, part) not in self._scales:
            self._compile([(tokens, {})])
            own = self._outcome(Screen(tokens, part, {}, None))
            first = self.journal.screened(tokens, part)[DEFAULT]
            if first.us and not own.us:
                raise InputError(f"the engine's default {own.fault} on one GPU: {own.detail}")
            self._scales[tokens, part] = first.us / own.us if first.us and own.us else 1.0
        return self._scales[tokens, part]


class Pool(Measurer):
    """`on_loss` is told why another GPU is given up."""

    def __init__(
        self, workers: Sequence[Asked], journal: Journal, on_loss: Callable[[str], None]
    ) -> None:
        super().__init__(workers[0], journal)
        self._first, self._on_loss = Measurer(workers[0], journal), on_loss
        self._others = {place: _OtherGpu(w, journal) for place, w in enumerate(workers) if place}

    @property
    def devices(self) -> int:
        return 1 + len(self._others)

    def screen(self, jobs: Sequence[Job], deadline: float) -> bool:
        defaults = [job for job in jobs if not job[2]]
        in_time = self._first.screen(defaults, deadline)
        while in_time and (left := [job for job in jobs if not self._is_done(job)]):
            in_time = self._spread(left, deadline)
        return in_time

    def _spread(self, jobs: list[Job], deadline: float) -> bool:
        measurers: dict[int, Measurer] = {0: self._first, **self._others}
        threads, in_time = ThreadPoolExecutor(len(measurers)), True
        try:
            shares = {
                place: threads.submit(measurer.screen, jobs[turn :: len(measurers)], deadline)
                for turn, (place, measurer) in enumerate(measurers.items())
            }
            for place, share in shares.items():
                try:
                    in_time &= share.result()
                except InputError as error:
                    if not place:
                        raise
                    del self._others[place]
                    self._on_loss(str(error))
        finally:
            # After Ctrl-C they end with their workers.
            threads.shutdown(wait=False)
        return in_time

    def _is_done(self, job: Job) -> bool:
        tokens, part, config = job
        return key_of(config) in self.journal.screened(tokens, part)
