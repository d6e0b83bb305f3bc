"""One timeline of the engine: slices of time, each split among the states that it was in."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Ints, Total, weighted_quantile
from stallscope.timeline.admission import Admission
from stallscope.timeline.host import Host
from stallscope.timeline.progress import Progress
from stallscope.timeline.state import Activity as Activity
from stallscope.timeline.stepcost import StepCost
from stallscope.timeline.traffic import Traffic

# Streams wait for each other's prompts on any healthy server. A prompt of our own load counts
# as interference only if it is long, and stops the others for many steps.
LONG_PROMPT_TOKENS = 256
LONG_PROMPT_STEPS = 10


class Holdup(StrEnum):
    """What the API server did while a request or its last token waited for it."""

    BUSY = "frontend"
    HEAVY_SAMPLING = "heavy-sampling"
    GC = "gc"
    PAUSED = "paused"
    LONG_PROMPT = "other-prefill"


@dataclass(frozen=True)
class Intervals:
    """Any number for each request. `owner` is the request's place in the timeline."""

    owner: Ints
    start_s: Floats
    end_s: Floats

    def per_request(self, total: Total, requests: int) -> Floats:
        amounts = total.between(self.start_s, self.end_s)
        return np.bincount(self.owner, amounts, requests).astype(float)


@dataclass(frozen=True)
class Stay:
    """Each request's time in the engine, after its admission.

    It got room in the KV cache at `room_s`, its first token was made at `first_s`, and its last
    one left at `left_s`. It took `sequences` places in each of `decode_steps`.
    """

    room_s: Floats
    first_s: Floats
    left_s: Floats
    decode_steps: Floats
    sequences: Floats
    preempted: Intervals
    # Seconds on the way in, and on the way out.
    holdups: dict[Holdup, tuple[Floats, Floats]] = field(default_factory=dict)


@dataclass(frozen=True)
class Timeline:
    """`seconds` adds up to `busy_s` in each slice: the time with a request of ours in the engine.

    `requests` are those of the load that got a token; `prefill_s` and `long_prompt` go with them.
    """

    requests: Requests
    admission: Admission
    stay: Stay
    prefill_s: Floats
    long_prompt: Flags
    edges: Floats
    busy_s: Floats
    seconds: dict[Activity, Floats]
    progress: Progress
    step_cost: StepCost
    # What the replay's scheduler charges for our prompts in each slice.
    prefill_work_s: Floats
    # Other clients' sequences in our batches, on average.
    others_in_batch: float
    # Whether it is the length of their prompts that sets other clients apart from our load.
    others_are_long: bool
    host: Host | None
    traffic: Traffic
    # What a step with a prompt in it takes the host, however few its tokens.
    prefill_floor_s: float = 0.0
    # Whether sequences go on decoding in a step that reads a prompt.
    mixed_steps: bool = True
    # Of the ordinary work in each slice, the share in which the device waited for the host.
    host_work_share: Floats | float = 0.0
    # For each request: how long a buffer held its first token, and the part of `prefill_s` that a
    # cache could have spared it.
    buffered_s: Floats | float = 0.0
    reread_s: Floats | float = 0.0

    def relabelled(self, work: Activity, waste: Activity, share: Floats | float) -> "Timeline":
        """With a share of what counted as work known to be waste."""
        moved_s = self.seconds[work] * np.clip(share, 0, 1)
        changed = {work: self.seconds[work] - moved_s, waste: self.seconds[waste] + moved_s}
        return replace(self, seconds=self.seconds | changed)


def every_activity(seconds: dict[Activity, Floats]) -> dict[Activity, Floats]:
    return dict.fromkeys(Activity, np.zeros_like(seconds[Activity.DECODE])) | seconds


def prompts_are_long(theirs: Floats, ours: Floats) -> bool:
    """Both are the prompts' tokens."""
    if not len(theirs):
        return False
    usual = weighted_quantile(theirs, theirs, 0.5)
    return bool(usual >= min(LONG_PROMPT_TOKENS, 2.5 * np.median(ours)))
