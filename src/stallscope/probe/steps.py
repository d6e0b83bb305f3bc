"""Each step as the scheduler sees it: the batch, its token counts, and the queue's length."""

import itertools
from collections.abc import Collection, Container, Iterator, Mapping, Sized
from time import monotonic_ns
from typing import Any

from stallscope.probe.batch_encoder import BatchEncoder
from stallscope.probe.collector import Collector
from stallscope.run.probe_tables import (
    EngineSetting,
    Preemption,
    ProbeRow,
    Sequence,
    Setting,
    Step,
)
from stallscope.run.tables import UNKNOWN

# The hooks buffer (kind, step, time, payload). By kind, the payload is the arguments of
# `_read_arrival`, those of `_read_batch`, when scheduling ended, or when output processing ended.
ARRIVAL, BATCH, REPEAT, RESULTS = range(4)

_MAX_NAME = 160
_MAX_IN_TRANSIT_NS = 120 * 10**9
_DEFAULTS = {
    "logprobs": None,
    "prompt_logprobs": None,
    "temperature": 0,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}
# These hold users' text or tokens, so only their presence is noted.
_PRESENCE_ONLY = ("structured_outputs", "logit_bias", "bad_words", "allowed_token_ids")


class ScheduledSteps(Collector):
    """Turns what an engine's scheduler hooks have buffered into rows."""

    name = "engine steps"

    def __init__(self) -> None:
        super().__init__()
        self._sequence_numbers = itertools.count()
        self._live: dict[str, Sequence] = {}
        self._scheduled: set[str] = set()
        self._in_flight: dict[int, tuple[Any, ...]] = {}
        self._encoder = BatchEncoder(self.pid)

    def present(self) -> Container[str]:
        """The ids of the requests that the scheduler still holds."""
        raise NotImplementedError

    def settings(self) -> Mapping[Setting, int]:
        raise NotImplementedError

    def request_of(self, name: str) -> str:
        """The id that the choices of one request share."""
        return name

    def drain(self) -> Iterator[ProbeRow]:
        # Looked up first: a request that is gone now is in no step that is not yet in the buffer.
        # One that was never scheduled may still be on its way to the scheduler.
        present, expired_ns = self.present(), monotonic_ns() - _MAX_IN_TRANSIT_NS
        gone = [
            (name, row)
            for name, row in self._live.items()
            if name not in present and (name in self._scheduled or row.arrived_ns < expired_ns)
        ]
        rows = self._read_buffer()
        for name, row in gone:
            # A client may have used the id again.
            if self._live[name] is row:
                del self._live[name]
                self._scheduled.discard(name)
        yield from rows
        yield from self._encoder.close()

    def snapshot(self) -> Iterator[ProbeRow]:
        yield from self._live.values()
        for name, value in self.settings().items():
            yield EngineSetting(self.pid, name, int(value))

    def _read_buffer(self) -> list[ProbeRow]:
        rows: list[ProbeRow] = []
        in_flight, pid = self._in_flight, self.pid
        for kind, step, time_ns, payload in self.take():
            if kind is REPEAT:
                if count := self._encoder.repeat(step):
                    in_flight[step] = time_ns, payload, (count, 0, count, 0, UNKNOWN)
            elif kind is RESULTS:
                if begun := in_flight.pop(step, None):
                    rows.append(Step(pid, step, begun[0], begun[1], time_ns, payload, *begun[2]))
            elif kind is BATCH:
                self._read_batch(rows, step, time_ns, *payload)
            else:
                self._read_arrival(rows, time_ns, *payload)
        return rows

    def _read_arrival(
        self,
        rows: list[ProbeRow],
        time_ns: int,
        name: str,
        prompt_tokens: int,
        sampling: Any,
        answers: bool = True,
    ) -> None:
        number, options = next(self._sequence_numbers), describe_options(sampling)
        shown = stored_name(self.request_of(name))
        row = Sequence(self.pid, number, shown, time_ns, prompt_tokens, options, answers)
        self._live[name] = row
        rows.append(row)

    def _read_batch(
        self,
        rows: list[ProbeRow],
        step: int,
        start_ns: int,
        scheduled_ns: int,
        tokens: Mapping[str, int],
        drafts: Mapping[str, Sized],
        prefilling: Collection[str],
        preempted: Collection[str] | None,
        waiting: int,
        kv_usage: float,
        lacked_kv: bool = False,
    ) -> None:
        def number_of(name: str) -> int:
            if name not in self._live:
                self._read_arrival(rows, UNKNOWN, name, UNKNOWN, None)
            self._scheduled.add(name)
            return self._live[name].sequence

        prefill, decode = self._encoder.add_step(step, tokens, drafts, prefilling, number_of)
        rows += [Preemption(self.pid, number_of(name), step) for name in preempted or ()]
        counts = len(tokens), prefill, decode, waiting, kv_usage, lacked_kv
        self._in_flight[step] = start_ns, scheduled_ns, counts


def stored_name(name: str) -> str:
    return name[:_MAX_NAME].encode(errors="replace").decode()


def describe_options(sampling: Any) -> str:
    values = {name: getattr(sampling, name, None) for name in _DEFAULTS}
    numbers = [
        f"{name}={value:g}"
        for name, value in values.items()
        if value not in (None, _DEFAULTS[name])
    ]
    return " ".join(numbers + [name for name in _PRESENCE_ONLY if getattr(sampling, name, None)])
