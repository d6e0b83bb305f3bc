"""What a replay is given: requests, an engine's limits and its steps' times. And what it notes."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import msgspec
import numpy as np

# A part of a prompt that other requests may have too, with its tokens.
Segment = tuple[Hashable, int]
# On a CPU, a BLAS library may multiply only passes of at least so many tokens.
SMALL_TOKENS = 32


class Job(msgspec.Struct, frozen=True, gc=False):
    """One request. A recorded one has the `prefill_s` that it took, a predicted one its tokens."""

    scheduled_s: float
    # After the end of the request that made room for it in the client.
    turnaround_s: float
    transit_s: float
    prefill_s: float
    decode_steps: int
    # Steps between getting a slot and the step of its first token.
    lag_steps: int = 0
    prefilled_elsewhere: bool = False
    # How many requests the engine took together in its first prefill after this one arrived.
    batched_together: int = 1
    sequences: float = 1
    # From the last step until the client has the token.
    return_s: float = 0.0
    # Of `transit_s`, what it was late in the client; and how long a buffer held its first token.
    late_s: float = 0.0
    buffered_s: float = 0.0
    prompt_tokens: int = 0
    # Known to come from a cache, whatever its `segments` find there.
    cached_tokens: int = 0
    # The start of its prompt. A later turn has the rest of it under the job's number.
    segments: tuple[Segment, ...] = ()
    # The next job is the next turn of its conversation.
    continues: bool = False


class ByTokens(Protocol):
    def __getitem__(self, tokens: Any, /) -> float: ...


@dataclass(frozen=True)
class Flat:
    """What a step takes beside its sequences and its recorded prefills."""

    base_s: float

    def __getitem__(self, sequences: float) -> float:
        return self.base_s if sequences else 0.0


@dataclass(frozen=True)
class StepTimes:
    """A step takes `decode_s` by its sequences, or with a prefill `mixed_s` by all its tokens.

    To that come its sequences, their tokens of context, the pairs of tokens that its prompts attend
    over, and its prompts. The host needs `prefill_floor_s` to launch one with a prefill, or
    `graph_floor_s` if it has at most `graph_tokens`, and `launch_sequence_s` for each sequence.
    """

    decode_s: ByTokens
    mixed_s: ByTokens
    sequence_s: float
    context_s: float = 0.0
    pair_s: float = 0.0
    prompt_s: float = 0.0
    # More for each sequence in a step with a prefill, which an engine may run in several passes.
    beside_prefill_s: float = 0.0
    # More for each prompt token in a small pass.
    small_token_s: float = 0.0
    prefill_floor_s: float = 0.0
    graph_floor_s: float = 0.0
    graph_tokens: int = 0
    launch_sequence_s: float = 0.0
    # For the first decode step after prefills, if the host is not that far ahead of the device.
    decode_launch_s: float = 0.0
    # The API server takes requests one at a time, and needs so long for one and for each token.
    # It first reads all those of a burst, which takes as long again.
    request_s: float = 0.0
    tokenizing_s: float = 0.0
    # It passes on a sequence's token in this time, which delays new requests as it fills a step.
    streaming_s: float = 0.0
    # The turns of its event loop that a new request needs, each with a step's tokens.
    turns: float = 0.0
    # By which each stream delays a new request, however much time the API server has to spare.
    quiet_delay_s: float = 0.0
    # From the engine to the client.
    return_s: float = 0.0


def streaming_delay_s(turns: float, turn_s: Any, step_s: Any) -> Any:
    """Of a new request, if the API server passes on a step's tokens in `turn_s`. Takes arrays."""
    return turns * turn_s / (1 + (step_s / (turn_s + 1e-9)) ** 4)


def in_small_passes(chunks: Sequence[float], *, equal: bool) -> float:
    """The tokens of a step's chunks that are multiplied in passes of under `SMALL_TOKENS`.

    An `equal` pass takes as many tokens of each prompt that has any left as the shortest has."""
    lengths = sorted(chunks) if equal else [sum(chunks)]
    parts = enumerate(pairwise([0, *lengths]))
    passes = ((len(lengths) - ended) * (length - before) for ended, (before, length) in parts)
    return sum(tokens for tokens in passes if tokens < SMALL_TOKENS)


class KvUse(msgspec.Struct, frozen=True):
    """What a request holds of the KV cache: `token` for each of its tokens, `windowed` more for
    each of the last `window_tokens`, and a `fixed` amount for a state and for unused blocks."""

    token: float = 1.0
    windowed: float = 0.0
    window_tokens: int = 0
    fixed: float = 0.0

    def held(self, tokens: Any) -> Any:
        """Takes arrays."""
        in_window = np.minimum(tokens, self.window_tokens)
        return self.token * tokens + self.windowed * in_window + self.fixed


class Limits(msgspec.Struct, frozen=True):
    """Of one engine."""

    slots: int
    batch_tokens: float = math.inf
    kv_tokens: float = math.inf
    kv_use: KvUse = KvUse()
    block_tokens: int = 0
    # Sequences go on decoding in a step with a prefill.
    mixed_steps: bool = True
    # A step is scheduled when the one before it begins.
    overlaps: bool = False
    # A step's tokens are handed over when the next has ended.
    late_tokens: bool = False
    # A request is admitted only if every whole answer will fit the KV cache.
    reserves_answers: bool = False
    caches_prefixes: bool = True
    # A chunk of fewer tokens attends as slowly as a decode step does.
    few_tokens: int = 0
    # A step runs in passes that have equally many tokens of each prompt.
    equal_passes: bool = False
    # No request waits for the KV cache. When that is full, all that are running fail.
    fails_when_full: bool = False


@dataclass(frozen=True)
class Pace:
    """The recorded step times: the engine took `time_s[i]` to get through `work_s[i]` of work.

    Both start at zero and rise strictly. Past the end, the mean pace holds.
    """

    work_s: Sequence[float]
    time_s: Sequence[float]

    def time_at(self, work_s: float) -> float:
        return _follow(self.work_s, self.time_s, work_s)

    def work_at(self, time_s: float) -> float:
        return _follow(self.time_s, self.work_s, time_s)


class Served:
    """Each request's times, and each engine's runs of like steps.

    A run is seven numbers: its end, a step's time, its steps that decode, their batch, its context,
    its prompt tokens, and what `Held` others back.
    """

    def __init__(self, requests: int, engines: int) -> None:
        self.arrived_s = [math.nan] * requests
        self.first_s = [math.nan] * requests
        self.last_s = [math.nan] * requests
        self.preempted_s: dict[int, float] = {}
        self.failed: list[int] = []
        self.preemptions = self.cached_tokens = 0
        self.work_s = 0.0
        self.steps: list[list[float]] = [[] for _ in range(engines)]


def _follow(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    if x >= xs[-1]:
        return x * ys[-1] / xs[-1]
    at = max(bisect_right(xs, x), 1)
    return ys[at - 1] + (x - xs[at - 1]) * (ys[at] - ys[at - 1]) / (xs[at] - xs[at - 1])
