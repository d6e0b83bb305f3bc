"""What time can go to. The values are those of the JSON."""

from enum import StrEnum


class State(StrEnum):
    # An engine is in one of these at any time. Without the probe, some are only estimated.
    DECODE = "decode"
    PREFILL = "prefill"
    LONG_PREFILL = "long-prefill"
    OTHER_CLIENT_PREFILL = "others-prefill"
    OTHER_CLIENT_DECODE = "others-decode"
    PREFIX_MISS = "rereading"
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
    # What makes every step slower than it should be.
    HOST_CODE = "host-code"
    GRAMMAR = "grammar"
    DEBUGGING = "debugging"
    KV_TRANSFER = "kv-transfer"
    MEDIA = "media"
    HOST_WEIGHTS = "host-weights"
    SMALL_CHUNKS = "small-chunks"
    SLOW_BACKEND = "slow-backend"
    TEMPLATE = "template"
    SLOW_STEPS = "slow-steps"
    # Only a request is in these: the engine's ordinary work, as it is to that request.
    COMPUTING = "computing"
    HOST_WORK = "host-work"
    OTHER_PREFILL = "other-prefill"
    WAITING = "waiting"
    PREEMPTED = "preempted"
    LARGER_BATCH = "larger-batch"
    # And these lie outside the engine.
    UNSENT = "unsent"
    TRANSIT = "transit"
    CAPPED = "capped"
    BUFFERED = "buffered"
    FRONTEND = "frontend"
    DELIVERY = "delivery"
    # A job that wants no CPU or GPU.
    ASLEEP = "asleep"


ENGINE_STATES = tuple(State)[: list(State).index(State.COMPUTING)]
# The engine's ordinary work.
WORK = (State.DECODE, State.PREFILL, State.LONG_PREFILL, State.OTHER_CLIENT_DECODE)
STEP_OVERHEADS = ENGINE_STATES[ENGINE_STATES.index(State.HOST_CODE) :]
# Losses that have no cause.
UNATTRIBUTED = frozenset({State.OWN_THREADS, State.STOLEN, State.UNEXPLAINED, State.OBSERVER})
# Waits that a slowed engine can bring about.
QUEUES = frozenset({State.WAITING, State.PREEMPTED})
# Losses of one process or device, and so of one rank.
OF_A_RANK = frozenset(
    {
        *(State.THROTTLED, State.CPU_WAIT, State.OVERSUBSCRIBED, State.PAUSED, State.PAGING),
        *(State.STORAGE, State.REMOTE_MEMORY, State.MEMORY_BUS, State.GC, State.COMPILING),
        *(State.GPU_THROTTLED, State.GPU_SHARED),
    }
)

# What the host's own counters show.
HOST_LOSSES = (
    State.THROTTLED,
    State.CPU_WAIT,
    State.OWN_THREADS,
    State.OVERSUBSCRIBED,
    State.STOLEN,
    State.PAUSED,
    State.PAGING,
    State.STORAGE,
    State.UNEXPLAINED,
)
