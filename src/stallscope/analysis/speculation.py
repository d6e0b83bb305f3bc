"""What speculative decoding makes a token cost, against a plain step."""

from dataclasses import dataclass

import numpy as np

from stallscope.analysis.activity import Activity
from stallscope.analysis.chunks import Gaps
from stallscope.analysis.metrics import Metrics
from stallscope.analysis.requests import Requests
from stallscope.analysis.series import Level, ratio
from stallscope.analysis.stepcost import time_probes
from stallscope.analysis.timeline import Timeline
from stallscope.engines.engine import Signal

_SAME_STEP_S = 0.001
# A drafted token is made and checked, each for at most a plain step.
_MOST_STEPS_PER_DRAFT = 2
# An engine's speed drifts by this much between the load and the probes.
_DRIFT = 1.1


@dataclass(frozen=True)
class Drafts:
    drafted: float
    accepted: float


@dataclass(frozen=True)
class Speculation:
    """Each stream gets a token every `token_s`, and would without drafts every `plain_s`."""

    drafts: Drafts
    token_s: float
    plain_s: float | None
    lost_share: float


def count_drafts(requests: Requests, metrics: Metrics) -> Drafts | None:
    own = Drafts(
        float(np.nansum(requests.draft_tokens)), float(np.nansum(requests.accepted_tokens))
    )
    counted = Drafts(metrics.gained(Signal.DRAFT_TOKENS), metrics.gained(Signal.ACCEPTED_TOKENS))
    return next((drafts for drafts in (own, counted) if drafts.drafted > 0), None)


def by_step(gaps: Gaps) -> Gaps:
    """The tokens that one step accepted come in a row of chunks, which become one."""
    order = np.lexsort((gaps.end_s, gaps.request))
    request, start_s, end_s = gaps.request[order], gaps.start_s[order], gaps.end_s[order]
    opens = np.flatnonzero((end_s - start_s > _SAME_STEP_S) | (np.diff(request, prepend=-1) != 0))
    if not len(opens):
        return gaps
    ends_s, tokens = np.maximum.reduceat(end_s, opens), np.add.reduceat(gaps.tokens[order], opens)
    return Gaps(request[opens], start_s[opens], ends_s, tokens)


def weigh_speculation(
    timeline: Timeline, sent: Requests, metrics: Metrics, output_layer_share: float | None
) -> Speculation | None:
    if not (drafts := count_drafts(timeline.requests, metrics)):
        return None
    requests, decode_s = timeline.requests, float(timeline.seconds[Activity.DECODE].sum())
    decoding = Level.of_intervals(timeline.stay.first_s, timeline.stay.left_s)
    streams = float(
        ratio(decoding.integral().values[-1], decoding.occupied().integral().values[-1])
    )
    steps = float(ratio(requests.later_tokens.sum(), streams))
    token_s = float(ratio(decode_s, steps))
    if not (probed := time_probes(sent)) or not timeline.traffic.alone:
        return Speculation(drafts, token_s, None, 0.0)
    # A prompt of a few tokens is never drafted for, so it shows a plain step. Whatever else is in
    # its time, such as the way to the server, only makes the loss seem smaller.
    slope_s = probed.per_token_s / (1 - (output_layer_share or 0.0))
    plain_s = probed.single_s + slope_s * max(streams - 1, 0)
    lost_s = min(decode_s - plain_s * steps, _MOST_STEPS_PER_DRAFT * drafts.drafted * plain_s)
    share = float(ratio(lost_s, decode_s)) if token_s > _DRIFT * plain_s else 0.0
    return Speculation(drafts, token_s, plain_s, share)
