"""Each cause in a sentence or two. docs/causes.md begins each cause's section with the same."""

from stallscope.diagnosis.findings import pointer as pointer

EXPLANATIONS = {
    "client-saturated": "Requests left the client later than they were due, so the server did "
    "not have them yet. The time was lost before the server.",
    "connection-cap": "Something in front of the engine lets only so many requests through at "
    "once. The rest wait outside, while the engine's own queue is empty.",
    "proxy-buffering": "Something between the engine and the client collects the stream and "
    "passes it on in heaps. The first token arrives late, and the last does not.",
    "frontend-bound": "The API server, which parses, tokenises and streams on one event loop, "
    "cannot keep up. Requests and tokens wait in it, outside the engine.",
    "queueing": "More requests arrive than the engine runs at once, so they wait for a slot "
    "while it works at full speed.",
    "prefill-interference": "Requests stand still, or get their tokens slowly, while the engine "
    "reads other requests' prompts.",
    "heavy-sampling": "Some requests ask for many choices or for costly sampling options. Every "
    "request that shares a step with them waits for that work.",
    "kv-preemption": "The KV cache is full. The engine sets running requests aside and reads "
    "their tokens again later, and new ones wait for room.",
    "prefix-cache-miss": "The engine reads text again that an earlier prompt held too, because "
    "its prefix cache is off or loses it, or because the prompts differ before that text.",
    "speculation-loss": "Drafting and checking tokens costs more than the accepted drafts save, "
    "so a token takes longer than it would without speculation.",
    "cpu-quota": "The engine's cgroup, such as a container with a CPU limit, uses up its CPU "
    "time for a period. The kernel then stops the engine until the next.",
    "cpu-contention": "The engine is ready to run, but waits while other processes use its CPUs.",
    "thread-oversubscription": "The engine has more working threads than CPUs, so they spend "
    "their time waiting for each other.",
    "process-paused": "The engine's process stands still: a signal or a debugger has stopped "
    "it, or its cgroup is frozen.",
    "gc-pause": "Python's garbage collector stops one of the server's processes, and the "
    "requests that need that process wait.",
    "page-faults": "Memory that the engine needs, such as mapped weights, is not in RAM. It "
    "waits while the kernel reads those pages from a drive.",
    "storage-latency": "The engine's thread is blocked in its own reads or writes of files.",
    "numa-remote": "The engine's memory lies on another NUMA node than its CPUs, so it reads "
    "that memory more slowly.",
    "host-memory-bandwidth": "Other processes use up the host's memory bandwidth, so the same "
    "step takes the engine more CPU time.",
    "launch-bound": "The GPU finishes kernels faster than the host launches them, and idles in "
    "between. A CUDA graph launches a whole step at once.",
    "host-sync": "The host waits for the GPU, and the GPU then waits for the host. They take "
    "turns where they could work at the same time.",
    "jit-compile": "Triton or torch compiles code for a case that it has not met before, while "
    "requests wait.",
    "input-stall": "The program waits for its next batch of input, because loading the data is "
    "slower than computing on it.",
    "transfer-bound": "A step waits for data to cross the link between the host and the GPU, "
    "which is far slower than the GPU's own memory.",
    "slow-kernel": "A kernel takes much longer than its bytes and arithmetic need on this GPU, "
    "as when its tile was not tuned for the shape.",
    "small-kernels": "Several tiny kernels run in a row, and each pays for its own start and "
    "its own pass over memory. One fused kernel would pay once.",
    "gpu-throttled": "The GPU runs below its full clock, because of heat, a hardware slowdown, "
    "a clock setting or a lowered power limit.",
    "gpu-contention": "Another process runs kernels on the same GPU, and the engine's kernels "
    "wait for their turn.",
    "rank-straggler": "One rank keeps reaching the collectives last, and the others wait for it.",
    "pipeline-bubble": "A later pipeline stage prepares its step only after its input has "
    "arrived, though it could have done so while it waited.",
    "slow-link": "Large messages between ranks move far more slowly than their link can carry "
    "them, or one replica is much farther from the router than the others.",
    "uneven-routing": "The router sends one replica more than its share. Requests crowd there, "
    "while other replicas have room.",
    "slow-replica": "One replica takes longer for a step than the others do for the same batch, "
    "and nothing that was seen on its host says why.",
    "slow-weight-load": "The server's start waits for its weights, which are downloaded or load "
    "slowly.",
    "cold-compile": "The server compiles its model at the start, instead of loading the result "
    "from a cache.",
    "unexplained": "Time that no recorded signal accounts for. It is never spread over the other "
    "causes, and `stallscope doctor` shows how to see more.",
}


def explanation(cause: str) -> str:
    """Empty for an id that this version does not know, as in a later version's run."""
    return EXPLANATIONS.get(cause, "")


def about(cause: str) -> str:
    """A finding's last line. It has the words too, since an installed wheel has no docs."""
    return f"About {cause}: {explanation(cause)} See {pointer(cause)}"
