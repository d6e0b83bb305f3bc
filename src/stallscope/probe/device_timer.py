"""Decides which steps get CUDA events, and reads the events back.

An event costs the host as much as a kernel launch, which is free while the GPU is the bottleneck.
While the host is, consecutive CUDA graph replays are only sampled.
"""

import time
from collections.abc import Iterator

import msgspec

from stallscope.probe.cuda_events import CudaError, DeviceClock, Events
from stallscope.run.probe_tables import Execution, Graph

SPARSE_EVERY = 32

# So many replays after any other step are timed, since the device may still be busy with that.
_AFTER_A_CHANGE = 3
# A step is host-bound if the GPU starts its forward pass at once. That also happens when the host
# waits for each result, so a long pass must take less than this share of the host's time.
_AT_ONCE_NS = 100_000
_SHORT_PASS_NS = 3_000_000
_DEVICE_SHARE = 0.7
_MAX_UNREAD = 4096
# Reading holds the GIL. In short bursts, it fits into the lead that the host has on the device.
_STEPS_PER_BURST = 16
_PAUSE_S = 0.01


class StepTimes(msgspec.Struct, gc=False):
    """A step as the hooks note it. `recorded` is how many of the `events` are in the stream."""

    step: int
    start_ns: int
    cpu_start_ns: int = 0
    graph: str = ""
    forward_ns: int = 0
    launched_ns: int = 0
    sample_ns: int = 0
    end_ns: int = 0
    cpu_end_ns: int = 0
    events: Events = ()
    recorded: int = 0
    run_ns: int = 0

    def row(self, pid: int, rank: int, device_ns: tuple[int, ...]) -> Execution:
        return Execution(
            pid,
            rank,
            self.step,
            self.graph,
            self.start_ns,
            self.forward_ns,
            self.launched_ns,
            self.sample_ns,
            self.end_ns,
            self.run_ns,
            *device_ns,
        )


class DeviceTimer:
    """`begin` and `record` are for the engine's thread, and `read` for the probe's.

    The engine's thread may count `skips` down for a replay, in place of calling `begin`.
    """

    def __init__(self, clock: DeviceClock) -> None:
        self.skips = 0
        self._clock = clock
        self._sparse = False
        self._replays = 0
        self._unread: list[StepTimes] = []

    def begin(self, step: StepTimes) -> None:
        full_graph = step.graph == Graph.FULL
        if full_graph and self.skips:
            self.skips -= 1
            return
        self._replays = self._replays + 1 if full_graph else 0
        self.skips = (SPARSE_EVERY - 1) * (self._sparse and self._replays >= _AFTER_A_CHANGE)
        self.record(step)

    def record(self, step: StepTimes) -> None:
        clock = self._clock
        events = step.events = step.events or clock.take()
        if status := clock.record(events[step.recorded], clock.stream):
            raise CudaError(f"cuEventRecord failed with status {status}")
        step.recorded += 1

    def read(self, steps: list[StepTimes]) -> Iterator[tuple[StepTimes, tuple[int, ...]]]:
        """The steps that the device is done with, each with its times and their error, if any."""
        self._unread += steps
        if len(self._unread) > _MAX_UNREAD:
            raise CudaError("the events of thousands of steps could not be read")
        if self._unread and self._clock.lock.acquire(blocking=False):
            try:
                done = self._read_done()
            finally:
                self._clock.lock.release()
            del self._unread[: len(done)]
            yield from done

    def _read_done(self) -> list[tuple[StepTimes, tuple[int, ...]]]:
        clock, unread = self._clock, self._unread
        if (error_ns := clock.anchor()) is None:
            return []
        timed, end = [i for i, step in enumerate(unread) if step.events], len(unread)
        # The stream runs in order, so all steps before one that is done are done too.
        while timed and not clock.is_done((last := unread[timed[-1]]).events[last.recorded - 1]):
            end = timed.pop()
        times_ns: dict[int, tuple[int, ...]] = {}
        host_bound = []
        for count, index in enumerate(timed, 1):
            step = unread[index]
            forward_ns, launched_ns, *end_ns = clock.times_ns(step.events[: step.recorded])
            times_ns[index] = forward_ns, launched_ns, max([launched_ns, *end_ns]), error_ns
            clock.release(step.events)
            if step.graph == Graph.FULL:
                longest_ns = max(_SHORT_PASS_NS, _DEVICE_SHARE * (step.end_ns - step.start_ns))
                host_bound.append(
                    forward_ns - step.forward_ns < _AT_ONCE_NS + error_ns
                    and launched_ns - forward_ns < longest_ns
                )
            if not count % _STEPS_PER_BURST and not self._sparse:
                time.sleep(_PAUSE_S)
        if host_bound:
            self._sparse = sum(host_bound) >= 0.75 * len(host_bound)
        return [(unread[index], times_ns.get(index, ())) for index in range(end)]
