"""What an engine can be doing, and what can keep it from that."""

from enum import StrEnum


class Activity(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"
    LONG_PREFILL = "long-prefill"
    OTHERS_PREFILL = "others-prefill"
    OTHERS_DECODE = "others-decode"
    REREADING = "rereading"
    SPECULATING = "speculating"
    REMOTE_MEMORY = "remote-memory"
    MEMORY_BUS = "memory-bus"
    THROTTLED = "throttled"
    CPU_WAIT = "cpu-wait"
    OWN_THREADS = "own-threads"
    OVERSUBSCRIBED = "oversubscribed"
    STOLEN = "stolen"
    PAUSED = "paused"
    PAGING = "paging"
    STORAGE = "storage"
    UNEXPLAINED = "unexplained"
    # The probe times the rest. Without it, `unprobed` estimates some.
    HEAVY_SAMPLING = "heavy-sampling"
    RECOMPUTING = "recomputing"
    GC = "gc"
    COMPILING = "compiling"
    LAUNCHING = "launching"
    HOST_SYNC = "host-sync"
    GPU_SHARED = "gpu-shared"
    GPU_THROTTLED = "gpu-throttled"
    SLOW_KERNEL = "slow-kernel"
    OBSERVER = "observer"


# What the host's own counters show.
HOST_LOSSES = (
    Activity.THROTTLED,
    Activity.CPU_WAIT,
    Activity.OWN_THREADS,
    Activity.OVERSUBSCRIBED,
    Activity.STOLEN,
    Activity.PAUSED,
    Activity.PAGING,
    Activity.STORAGE,
    Activity.UNEXPLAINED,
)
