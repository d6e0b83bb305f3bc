"""Every constant that sets a loss or a gain, with its origin.

A finding that rests on one has the `gain_source` `assumed`, and lists it. Thresholds, which only
decide whether something is looked at, stay with their rules.
"""

import msgspec


class Assumption(msgspec.Struct, frozen=True):
    """`claim` has a place for the value."""

    value: float
    claim: str
    origin: str

    @property
    def statement(self) -> str:
        return self.claim.replace("{}", f"{self.value:.3g}")

    def __str__(self) -> str:
        return f"{self.statement} ({self.origin})."


_ON_VLLM = "seen in vLLM's steps on a GPU"
_A_MODEL = "a simplification that was not measured"
_A_GUESS = "a guess"

SWITCH_COST = Assumption(
    1.7,
    "Threads that share a CPU lose {} times their time in the kernel",
    "llama.cpp with 2 to 16 threads on one CPU",
)
SPINNING = Assumption(1, "Each thread beyond {} per CPU spins away its time slices", _A_MODEL)
NUMA_DISTANCE = Assumption(
    1, "A step's time grows as the firmware's NUMA distance to the power {}", _A_MODEL
)
WARM_CACHES = Assumption(
    0.8, "With its CPU to itself, the host's work in a step takes {} of the time", _ON_VLLM
)
HOST_WITH_GRAPH = Assumption(
    0.68, "With a CUDA graph, the host's other work in a step takes {} of the time", _ON_VLLM
)
GRAPH_LAUNCH_US = Assumption(80, "An engine takes {} us to launch a step's graph", _ON_VLLM)
LEFT_WITH_GRAPH = Assumption(
    0.1, "A CUDA graph leaves a step its kernels' time, and at least {} of its length", _ON_VLLM
)
SAMPLING_OPTIONS = Assumption(1 / 3, "Sampling options take {} of the sampler's time", _ON_VLLM)
PLAIN_SAMPLING_MS = Assumption(0.7, "Without speculation, sampling takes {} ms a step", _ON_VLLM)
BANDWIDTH_BOUND = Assumption(
    0.65,
    "Kernels speed up with the GPU's clock until they use {} of its memory bandwidth",
    _A_MODEL,
)
LOOP_TURNS = Assumption(
    1, "A request that meets a stuck event loop in the API server waits for {} turn of it", _A_MODEL
)
WAIT_IN_PAUSE = Assumption(
    0.5, "A request that came during a pause waited for {} of it", "the mean for arrivals at random"
)

FREE_TOKENS_ON_CPU = Assumption(16, "On a CPU, {} prompt tokens cost a decode step", _A_GUESS)
FREE_TOKENS_ON_GPU = Assumption(256, "On a GPU, {} prompt tokens cost a decode step", _A_GUESS)
_EACH_SEQUENCE = "each further sequence adds {} of a decode step"
_NO_OTHER_BATCH = "a guess, since no other batch size was timed"
BATCH_COST_ON_GPU = Assumption(0.05, f"On a GPU, {_EACH_SEQUENCE}", _NO_OTHER_BATCH)
BATCH_COST_ON_CPU = Assumption(0.6, f"On a CPU, {_EACH_SEQUENCE}", _NO_OTHER_BATCH)
BATCH_COST_UNKNOWN = Assumption(0.3, f"On this device, {_EACH_SEQUENCE}", _NO_OTHER_BATCH)
SEQUENCE_AS_TOKEN = Assumption(
    1, "One more sequence in a step costs as much as {} prompt token", _A_MODEL
)
SEQUENCE_AS_TOKENS = Assumption(
    4,
    "On a CPU, one more sequence in a step costs as much as {} prompt tokens",
    "SmolLM2-135M in three engines",
)
# A load's own steps and short prompts outweigh these, where it has any.
BATCH_PRIOR_ON_GPU = Assumption(0.01, f"On a GPU, {_EACH_SEQUENCE}", _NO_OTHER_BATCH)
BATCH_PRIOR = Assumption(0.5, "{} of a decode step grows with its batch", _NO_OTHER_BATCH)

KERNEL_PEAK_SHARE = Assumption(0.7, "A tuned kernel reaches {} of the device's peak", _A_GUESS)
KERNEL_START_US = Assumption(4, "Even a tuned kernel takes {} us to start", _A_GUESS)
EXPERTS_START_US = Assumption(
    8, "An experts' kernel takes {} us to start and find its rows", _A_GUESS
)
DECODE_KERNEL_PEAK_SHARE = Assumption(
    0.87,
    "stallscope's decode kernel reaches {} of the memory bandwidth",
    "fitted in a server on an H200, at 1 to 32 tokens, to a version that was up to 6% slower",
)
LINK_PEAK_SHARE = Assumption(0.6, "Collectives reach {} of their link's peak", _A_GUESS)
KERNELS_FUSED = Assumption(3, "Fusion turns {} small kernels into one", _A_GUESS)
PROFILER_SLOWDOWN = Assumption(
    1.8, "PyTorch's profiler makes the host's dispatch take {} times as long", "fitted on an H200"
)
PROFILER_WITH_STACKS = Assumption(
    3, "With Python stacks, the profiler makes dispatch take {} times as long", _A_GUESS
)

CPU_SCALING = Assumption(0.8, "N threads multiply N to the power {} times as fast as one", _A_GUESS)
OUTPUT_TOKENS = Assumption(128, "An answer has {} tokens", "a guess, since no request was counted")
LENGTH_SPREAD = Assumption(
    0.5, "Lengths vary by {} of their mean", "a guess, since only their sums were recorded"
)
TEMPLATE_TOKENS = Assumption(
    30, "A plain chat template adds {} tokens", "SmolLM2's and Qwen2.5's own templates"
)
LIKE_REFERENCE = Assumption(
    1,
    "After the fix, steps take {}x the time of a healthy reference's",
    "the calibration file, scaled to this model, batch and device",
)

BANDWIDTH_REACHED = Assumption(
    0.75,
    "A healthy decode step reads at {} of the memory bandwidth",
    "0.85 on an H100, less a margin",
)
STEP_OVERHEAD_MS = Assumption(
    4, "A step takes {} ms beside its reading", "about 2 ms on an H100, doubled"
)
SLOWEST_GPU_GBS = Assumption(256, "A server's GPU reads {} GB/s or more", "GB10, L4 and T4 do")
SLOWEST_IGPU_GBS = Assumption(60, "Even an integrated GPU reads {} GB/s", _A_GUESS)
SLOWEST_CPU_GBS = Assumption(
    4, "Even one CPU core reads {} GB/s of weights", "llama.cpp on one core"
)
USUAL_GPU_GBS = Assumption(450, "The GPU reads {} GB/s", "a mid-range card's")
HOST_GBS = Assumption(50, "Weights on the host are read at {} GB/s", "two channels of DDR4-3200")
THREAD_TURN_MS = Assumption(
    5,
    "Each further thread on a CPU adds {} ms to a step",
    "the least in llama.cpp, for 30 layers and 8 to 32 threads a CPU",
)
LONGEST_STEP_S = Assumption(
    0.65, "No healthy decode step on a GPU takes over {} s", "a GB10 that reads all its memory"
)
USUAL_STEP_S = Assumption(0.15, "Without preemptions, a step takes {} s at most", _A_GUESS)
KV_TOKEN_KB = Assumption(160, "A token takes {} kB of KV cache", "a usual model of 8 to 14 billion")
PROMPT_TOKEN_COST = Assumption(
    0.25, "A prompt's token costs at most {} of a decoded one", "llama.cpp on one core"
)

WEIGHT_LOAD_GBS = Assumption(1, "A local NVMe drive loads weights at {} GB/s", _A_GUESS)
WARM_COMPILE = Assumption(
    0.2,
    "A warm compile cache leaves {} of the work that it covers",
    "the cold and warm starts in vLLM's pull requests 32191 and 37198",
)
