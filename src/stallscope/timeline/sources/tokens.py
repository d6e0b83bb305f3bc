"""The engine's timeline as it shows from outside: in the tokens, the metrics and the host."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.signals.chunks import Gaps, Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Flags, Floats, Intervals, Total, ratio
from stallscope.signals.slicer import Slicer
from stallscope.timeline.admission import Admission, admit
from stallscope.timeline.delivery import as_generated, find_buffering, find_lag, without_lag
from stallscope.timeline.host import Host, explain_host
from stallscope.timeline.preemption import split_off_preempted, waited_for_kv
from stallscope.timeline.prefill import PrefillWindows, split_prefills
from stallscope.timeline.progress import cut_slices, track_progress
from stallscope.timeline.requests import RequestIntervals, RequestTimeline, RequestTimes
from stallscope.timeline.state import State
from stallscope.timeline.stepcost import (
    BatchHints,
    Decoding,
    StepCost,
    cheapest_step_tokens,
    fit_step_cost,
    time_short_prompts,
)
from stallscope.timeline.thread_states import time_stopped
from stallscope.timeline.timeline import (
    LONG_PROMPT_STEPS,
    LONG_PROMPT_TOKENS,
    every_state,
    prompts_are_long,
)
from stallscope.timeline.traffic import Traffic, find_traffic
from stallscope.timeline.waste.speculation import by_step, count_drafts

_LONGEST_DRAFT_STEPS = 8


def infer_timeline(run: Run, sent: Requests, chunks: Streams, metrics: Metrics) -> RequestTimeline:
    """At least one request of the load must have succeeded."""
    requests = sent.answered_load()
    buffered_s = find_buffering(run, requests, chunks, metrics)
    requests, gaps = as_generated(requests, chunks, buffered_s)
    delivered, lag_s = requests, find_lag(run, requests, chunks, metrics) * (not buffered_s.any())
    if lag_s.any():
        requests, gaps = without_lag(requests, gaps, lag_s)
    speculating = count_drafts(requests, metrics) is not None
    ran, preempted = split_off_preempted(by_step(gaps) if speculating else gaps, metrics)
    progress = track_progress(ran)
    traffic = find_traffic(metrics, sent, requests.last_s.max())
    paused = time_stopped(run)
    admission = admit(requests, run.manifest.server.slots, progress, traffic, metrics, paused)
    admission, kv_ready_s = _with_wait_for_kv(admission, requests, metrics)
    events_s = [admission.arrived_s, admission.started_s, requests.first_s, requests.last_s]
    edges = cut_slices(progress, np.concatenate([*events_s, [requests.last_s.max() + 1e-6]]))
    busy_s = Intervals(admission.arrived_s, requests.last_s).covered().per_slice(edges)
    host = explain_host(run, edges, busy_s)
    taken_s = host.lost_s if host else np.zeros_like(busy_s)

    steps, streams = progress.per_slice(edges)
    others = traffic.occupancy.others_at(edges[:-1])
    if admission.slots:
        others = np.minimum(others, (admission.slots.count - streams).clip(min=0))
    decoding = Decoding(steps, streams + others, (busy_s - taken_s).clip(min=0), taken_s)
    uncached = (prompt_sizes(requests) - np.nan_to_num(requests.cached_tokens)).clip(min=1)
    windows = PrefillWindows(admission.started_s, requests.first_s, uncached)
    accelerated = bool(host and host.uses_accelerator)
    hints = BatchHints(
        time_short_prompts(sent), run.manifest.server.output_layer_share, accelerated, traffic.alone
    )
    cost = fit_step_cost(decoding, windows.per_slice(edges) > 0, hints)
    cost = _under_ceiling(cost, decoding, windows, traffic, metrics, host, edges[-1])
    work = _split_work(edges, decoding, cost, windows, traffic)
    if speculating:
        work = _with_uneven_steps(work, decoding, cost)
    lost_s = {State.UNEXPLAINED: work.unexplained_s}
    if host:
        lost_s = host.with_stalls(Slicer(edges, busy_s), work.unexplained_s)
    return RequestTimeline(
        requests=delivered,
        admission=admission,
        times=_request_times(
            requests, kv_ready_s, preempted, _paused_in_transit_s(requests, admission, paused)
        ),
        prefill_s=work.prefill_s,
        long_prompt=work.long_prompt,
        edges=edges,
        busy_s=busy_s,
        seconds=every_state(work.seconds | lost_s),
        progress=progress,
        step_cost=cost,
        prefill_work_s=work.seconds[State.PREFILL] + work.seconds[State.LONG_PREFILL],
        others_in_batch=float(ratio((others * steps).sum(), steps.sum())),
        others_are_long=prompts_are_long(traffic.prompts.tokens, windows.tokens),
        host=host,
        traffic=traffic,
        buffered_s=buffered_s,
        mixed_steps=engine_named(run.manifest.server.engine).mixes_steps(
            run.manifest.server.settings
        ),
    )


def _with_wait_for_kv(
    admission: Admission, requests: Requests, metrics: Metrics
) -> tuple[Admission, Floats]:
    """A request that had a slot and still waited, with the cache full, waited for room in it."""
    waited = waited_for_kv(metrics, admission.slot_s, requests.first_s)
    usual_s = metrics.mean(Signal.PREFILL_S) or (requests.first_s - admission.slot_s).min()
    kv_ready_s = np.where(waited, requests.first_s - usual_s, -np.inf).clip(min=admission.slot_s)
    return replace(admission, started_s=np.maximum(admission.started_s, kv_ready_s)), kv_ready_s


def _paused_in_transit_s(requests: Requests, admission: Admission, paused: Total) -> Floats:
    """The shortest transit is no loss."""
    transit_s = admission.arrived_s - requests.sent_s
    stopped_s = paused.between(requests.sent_s, admission.arrived_s)
    return np.asarray(np.minimum(stopped_s, transit_s - transit_s.min()))


def _request_times(
    requests: Requests, kv_ready_s: Floats, preempted: Gaps, paused_s: Floats
) -> RequestTimes:
    owner = np.searchsorted(requests.id, preempted.request)
    # The choices of one request may be preempted at the same time.
    single = requests.choices[owner] == 1
    return RequestTimes(
        kv_ready_s=kv_ready_s,
        first_s=requests.first_s,
        left_s=requests.last_s,
        decode_steps=requests.later_tokens,
        sequences=requests.choices.astype(float),
        preempted=RequestIntervals(preempted.start_s, preempted.end_s, owner).where(single),
        frontend_s={State.PAUSED: (paused_s, np.zeros_like(paused_s))},
    )


@dataclass(frozen=True)
class _Work:
    seconds: dict[State, Floats]
    unexplained_s: Floats
    prefill_s: Floats
    long_prompt: Flags


def _split_work(
    edges: Floats, decoding: Decoding, cost: StepCost, windows: PrefillWindows, traffic: Traffic
) -> _Work:
    """What the engine did with the time that the host left it."""
    stalled, stepping = decoding.stalled(cost), decoding.steps > 0
    prompt_tokens = windows.per_slice(edges)
    over_s = (decoding.net_s - cost.work_s(decoding.steps, decoding.batch)).clip(min=0)
    spare_s = np.where(stalled | (prompt_tokens > 0), over_s, 0.0)
    prefills = split_prefills(edges, spare_s, stalled, stepping, windows, traffic.prompts)
    slow_prompt = prefills.request_s >= LONG_PROMPT_STEPS * cost.step_s
    long_prompt = slow_prompt & (windows.tokens >= LONG_PROMPT_TOKENS)
    long_tokens = windows.per_slice(edges, long_prompt.astype(float))
    long_s = prefills.ours_s * ratio(long_tokens, prompt_tokens).clip(0, 1)
    left_s = (spare_s - prefills.ours_s - prefills.others_s).clip(min=0)
    occupancy = traffic.occupancy
    serving_others = ~stepping & occupancy.seen_near(occupancy.others > 0, edges[:-1], edges[1:])
    seconds = {
        State.DECODE: decoding.net_s - spare_s,
        State.PREFILL: prefills.ours_s - long_s,
        State.LONG_PREFILL: long_s,
        State.OTHER_CLIENT_PREFILL: prefills.others_s,
        State.OTHER_CLIENT_DECODE: left_s * serving_others,
    }
    return _Work(seconds, left_s * ~serving_others, prefills.request_s, long_prompt)


def _with_uneven_steps(work: _Work, decoding: Decoding, cost: StepCost) -> _Work:
    """A step whose drafts were all rejected is long and gives one token. That is no stall."""
    rejected = (decoding.steps > 0) & (decoding.net_s < _LONGEST_DRAFT_STEPS * cost.step_s)
    drafting_s = work.unexplained_s * rejected
    seconds = work.seconds | {State.DECODE: work.seconds[State.DECODE] + drafting_s}
    return replace(work, seconds=seconds, unexplained_s=work.unexplained_s - drafting_s)


def _under_ceiling(
    cost: StepCost,
    decoding: Decoding,
    ours: PrefillWindows,
    traffic: Traffic,
    metrics: Metrics,
    host: Host | None,
    end_s: float,
) -> StepCost:
    """If every step held someone's prompt none stands out, but the token counts still tell."""
    step_tokens = cheapest_step_tokens(on_cpu=bool(host and not host.uses_accelerator)).value
    prompts = traffic.prompts
    during = prompts.after_s < end_s
    others = prompts.tokens[during].sum() - metrics.gained(Signal.CACHED_PROMPT_TOKENS)
    if others <= 1.5 * step_tokens * max(decoding.steps.sum(), 1):
        return cost
    token_s = decoding.net_s.sum() / (others + ours.tokens.sum())
    ceiling_s = float(token_s * (step_tokens + cost.batch))
    if ceiling_s >= cost.step_s:
        return cost
    return replace(cost, step_s=ceiling_s, is_ceiling=True).with_slope(cost.slope_s)
