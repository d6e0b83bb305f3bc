"""Which library a thread runs in, from samples of its instruction pointer. It is not stopped."""

import re
import struct
from collections import Counter
from contextlib import suppress

from stallscope.observe import files
from stallscope.observe.deep import perf

_RING_BYTES = 2**16
_EVERY_MILLISECOND = perf.Event(perf.SOFTWARE, perf.CPU_CLOCK, perf.SAMPLE_IP, period=1_000_000)
_CODE = re.compile(r"^(\w+)-(\w+) ..xp .*/(.*)$", re.MULTILINE)
_KERNEL_FROM = 2**63


class LibrarySampler:
    def __init__(self, pid: int) -> None:
        self._pid, self._ring = pid, perf.Ring(_RING_BYTES, tid=pid)
        with suppress(OSError):
            self._ring.add(_EVERY_MILLISECOND)

    def busiest(self) -> str:
        """Empty if the thread has not run, or may not be sampled."""
        data = self._ring.take()
        samples = (at for kind, at in perf.records(data) if kind == perf.RECORD_SAMPLE)
        addresses = [struct.unpack_from("<Q", data, at)[0] for at in samples]
        hits = Counter({"kernel": sum(address >= _KERNEL_FROM for address in addresses)})
        maps = files.read_all(f"/proc/{self._pid}/maps") if addresses else ""
        for low, high, name in _CODE.findall(maps):
            code = range(int(low, 16), int(high, 16))
            hits[name] += sum(address in code for address in addresses)
        name, count = hits.most_common(1)[0]
        return name if count else ""

    def close(self) -> None:
        self._ring.close()
