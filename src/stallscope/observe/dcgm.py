"""GPU counters from a DCGM exporter that the user names."""

from collections import defaultdict
from collections.abc import Mapping

from stallscope.engines.address import Address
from stallscope.engines.prometheus import samples_of
from stallscope.observe.poller import Poller
from stallscope.run.clock import now_ns
from stallscope.run.tables import UNKNOWN, Emit, GpuCounters

DCGM_SIGNAL = "DCGM counters"

# In the order of the columns. The first three are shares already, and the others rates.
_FIELDS = tuple(
    f"DCGM_FI_PROF_{name}"
    for name in ("SM_ACTIVE", "PIPE_TENSOR_ACTIVE", "DRAM_ACTIVE", "PCIE_TX_BYTES", "PCIE_RX_BYTES")
)
_TIMEOUT_S = 5.0
# DCGM writes a huge number for a field that it could not read.
_NO_READING = 1e14


class Dcgm(Poller):
    """`ours` maps the UUIDs of the server's GPUs to their indexes. Without it, all are read."""

    def __init__(self, address: Address, ours: Mapping[str, int]) -> None:
        super().__init__()
        self._address, self._ours = address, ours

    def poll(self, emit: Emit) -> None:
        try:
            reply = self._address.get("/metrics", _TIMEOUT_S)
        except OSError as error:
            self.note_missing(DCGM_SIGNAL, f"no answer: {error.strerror or error}", "check --dcgm")
            return
        rows = read_counters(reply.body, self._ours, now_ns()) if reply.status == 200 else []
        for row in rows:
            emit(row)
        if not rows:
            reason = f"the page (HTTP {reply.status}) has no profiling field for the server's GPUs"
            self.note_missing(
                DCGM_SIGNAL, reason, f"add {_FIELDS[2]} to the counters of that host's exporter"
            )


def read_counters(page: bytes, ours: Mapping[str, int], time_ns: int) -> list[GpuCounters]:
    by_gpu: dict[int, dict[str, float]] = defaultdict(dict)
    for series, value in samples_of(page, _FIELDS):
        label = series.labels.get("gpu", "")
        numbered = int(label) if label.isdecimal() and len(label) < 6 else None
        index = ours.get(series.labels.get("UUID", "")) if ours else numbered
        if index is not None and 0 <= value < _NO_READING:
            by_gpu[index][series.name] = value
    return [
        GpuCounters(time_ns, index, "dcgm", *(values.get(name, UNKNOWN) for name in _FIELDS))
        for index, values in by_gpu.items()
    ]
