"""A vLLM worker extension that takes the probe's hooks in and out every few steps.

A host-bound engine changes speed by a tenth within a second, which longer blocks cannot cancel.
"""

import threading
import time

from stallscope.lab.vllm_faults import WorkerFaults
from stallscope.probe.flusher import flusher

BLOCK_STEPS = 6


class Alternation(WorkerFaults):
    def time_steps(self):
        self._begin_timing()
        self._after_sampler(lambda _: self.stamps_ns.append(time.monotonic_ns()))

    def alternate_probe(self):
        """The first block is without the hooks."""
        self._begin_timing()

        def after_step(_):
            self.stamps_ns.append(time.monotonic_ns())
            block, step = divmod(len(self.stamps_ns) - 1, BLOCK_STEPS)
            if not step:
                _switch(on=block % 2)

        self._after_sampler(after_step)

    def end_timing(self):
        self.end_fault()
        _switch(on=False)
        _switch(on=True)
        return {
            "stamps_ns": self.stamps_ns,
            "writer_ns": _writer_cpu_ns() - self.writer_ns,
            "elapsed_ns": time.monotonic_ns() - self.began_ns,
        }

    def _begin_timing(self):
        self.stamps_ns, self.writer_ns, self.began_ns = [], _writer_cpu_ns(), time.monotonic_ns()


def _switch(on):
    for collector in flusher().collectors:
        if collector.name in ("engine steps", "device times", "garbage collections"):
            collector.attach() if on else collector.detach()


def _writer_cpu_ns():
    """With that of the thread which samples stacks."""
    threads = [thread for thread in threading.enumerate() if thread.name == "stallscope"]
    return sum(time.clock_gettime_ns(time.pthread_getcpuclockid(one.ident)) for one in threads)
