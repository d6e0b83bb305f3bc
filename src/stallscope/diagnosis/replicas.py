"""What a result says of replicas and hosts. The field names are the keys of `--json`."""

import msgspec

from stallscope.run.manifest import ServingRole


class HostResult(msgspec.Struct, frozen=True):
    """A node of the cluster. Its times are within `clock_error_ms` of the driver's.

    The three figures are None if its clock was never read. `lost` says what went wrong there.
    """

    name: str
    address: str
    clock_error_ms: float | None
    clock_offset_ms: float | None
    clock_drift_ppm: float | None
    workers: int
    replicas: tuple[str, ...]
    lost: str | None


class RankResult(msgspec.Struct, frozen=True):
    """Shares of the engine's busy time: what its host took, and when it alone held up a step."""

    rank: int | None
    host: str
    pid: int
    lost_share: float
    late_share: float | None


class ReplicaResult(msgspec.Struct, frozen=True):
    """`step_slowness` is its steps' time over the usual replica's, net of its `causes`.

    `kv_usage` and `waiting` are peaks of its own metrics. `differences` are its settings that most
    replicas do not share. A prefill or decode server has its `role`, and the mean time of a request
    between the two. `lost` says why it could not be read.
    """

    name: str
    host: str
    requests: int
    request_share: float
    time_share: float
    ttft_ms: float | None
    tpot_ms: float | None
    e2e_ms: float | None
    step_slowness: float | None
    causes: tuple[str, ...]
    ranks: tuple[RankResult, ...]
    kv_usage: float | None = None
    waiting: int | None = None
    preemptions: int | None = None
    differences: tuple[str, ...] = ()
    role: ServingRole | None = None
    kv_transfer_ms: float | None = None
    lost: str | None = None
