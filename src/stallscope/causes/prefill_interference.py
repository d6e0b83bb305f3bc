"""Requests stall, or get their tokens slowly, during the prefill of other requests' prompts.

Other clients' prompts show as the engine's count of prompt tokens less our own, so they need
`/metrics`. A load's own prompts, and all in a watch, count only from 256 tokens and ten steps'
time, since streams wait for each other's prefill on any healthy server. With the probe, waiting
behind a long prompt in the API server's tokeniser counts too.

If the other clients' prompts are long (256 tokens, or 2.5 times ours), the prediction is for their
requests moving to another replica. Otherwise it is for a separate prefill instance, and waiting for
a slot behind them is a queue. If every step held a prefill, the normal step is estimated from token
counts, and the interval is four times wider each way.
"""

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Proposal, Source
from stallscope.causes.base.evidence import (
    Evidence,
    HistoryEvidence,
    LiveEvidence,
    LoadEvidence,
    LogEvidence,
    SavedEvidence,
    WatchEvidence,
)
from stallscope.causes.base.knob_values import propose
from stallscope.engines.knobs import Knobs, Settings
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import ratio
from stallscope.timeline.assumptions import LONGEST_STEP_S
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.culprits import name_costliest
from stallscope.units import counted, duration

# In steps of 16, llama.cpp on a CPU took six times as long for a prefill.
_LEAST_STEP_TOKENS = 64


def detect(seen: LoadEvidence) -> Candidate:
    timeline, traffic = seen.timeline, seen.timeline.traffic
    others = timeline.share(State.OTHER_CLIENT_PREFILL, State.OTHER_PREFILL)
    theirs = others >= timeline.share(State.LONG_PREFILL)
    reason = "no other client sent a prompt"
    if len(traffic.prompts.tokens):
        reason = f"other clients' prompts took {others:.0%} of request time"
    short_s = timeline.spent_s(State.PREFILL, (timeline.times.first_s, timeline.times.left_s))
    if (short := short_s.sum() / timeline.total_s) >= 0.05:
        reason += f"; the load's own short prompts held its streams for {short:.0%}"
    return Candidate(
        _of_other_clients(timeline) if theirs else _of_our_load(timeline),
        _advice(seen, moved=theirs and timeline.others_are_long),
        reason if traffic.seen else None,
        _costliest(seen, State.OTHER_CLIENT_PREFILL if theirs else State.LONG_PREFILL),
    )


def detect_in_watch(seen: WatchEvidence) -> Candidate | None:
    """Never ruled out, here and in saved pages: prefills that slow every step leave no stall."""
    if not (prefills := seen.timeline.long_prefills):
        return None
    prefill_s = float(seen.timeline.seconds[State.LONG_PREFILL].sum())
    return Candidate(
        f"The prefill of {prefills.tokens:,.0f} tokens of long prompts took {duration(prefill_s)}, "
        "and other requests waited for it."
        + " The gain is of those others."
        * bool(prefills.own_s),
        _advice(seen, moved=bool(prefills.own_s)),
        culprit=_costliest(seen, State.LONG_PREFILL),
    )


def detect_in_pages(seen: SavedEvidence) -> Candidate | None:
    gaps = seen.timeline.gaps
    if gaps is None or gaps.prompts is None or not finished(seen.timeline.window):
        return None
    return Candidate(
        f"{gaps.stalls:,.0f} gaps between tokens took {duration(gaps.long_s)} or more, against a "
        f"normal {duration(gaps.normal_s)}. The prefill of "
        f"{counted(gaps.prompts.count, 'long prompt')} of about {gaps.prompts.mean_tokens:,.0f} "
        "tokens can account for them. The "
        "prediction counts those requests too; the others gain more.",
        _advice(seen, moved=True),
    )


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    work, stalls = seen.timeline.work, seen.timeline.stalls
    if not (stalls and (rows := stalls.prefilling).any()):
        return None
    usual_s = float(np.median(stalls.better_s[rows]))
    rate = ratio(work.tokens[rows].sum(), work.running_s[rows].sum())
    return Candidate(
        f"For {duration(work.seconds[rows].sum())} the engine mostly prefilled. A running request "
        f"got {rate:.2g} tokens/s meanwhile, where decoding alone gives {1 / usual_s:,.1f}.",
        _advice(seen, moved=True),
        assumed=(LONGEST_STEP_S,) * (usual_s == LONGEST_STEP_S.value),
    )


def remedy(seen: LoadEvidence, knobs: Knobs, settings: Settings) -> Proposal:
    """Steps that keep the longest gap within its SLO, or else make it four times shorter."""
    timeline, slo = seen.timeline, seen.run.manifest.workload.slo
    tokens = prompt_sizes(timeline.requests)[timeline.long_prompt].sum()
    tokens += timeline.traffic.prompts.tokens.sum()
    states = State.LONG_PREFILL, State.OTHER_CLIENT_PREFILL
    token_s = float(ratio(sum(timeline.seconds[state].sum() for state in states), tokens))
    gap_s, step_s = np.nan_to_num(timeline.requests.longest_gap_s).mean(), timeline.step_cost.step_s
    if not token_s:
        return Proposal()
    allowed_s = slo.limits_ms.get("chunk_gap", 0) / 1000 if slo else 0
    fitting = 2 ** int(
        np.log2(max(((allowed_s or gap_s / 4) - step_s) / token_s, _LEAST_STEP_TOKENS))
    )
    sizes = sorted({fitting, max(fitting // 2, _LEAST_STEP_TOKENS)}, reverse=True)
    gains = [(size, float(gap_s / (step_s + size * token_s))) for size in sizes]
    return propose(
        knobs.step_tokens, [one for one in gains if one[1] > 1], settings, "longest_gap_ms"
    )


def _advice(seen: Evidence, *, moved: bool) -> str:
    where = "Send the requests with long prompts to another replica"
    return (
        f"{where if moved else 'Give those prompts to a separate prefill instance'}; "
        "the prediction is for that. To only shorten each stall, "
        f"{seen.advice.smaller_prefill_steps}."
    )


def _costliest(seen: LiveEvidence, state: State) -> str | None:
    if not (probed := seen.probed):
        return None
    return name_costliest(probed, seen.requests, probed.batches.prefilling, probed.seconds[state])


def _of_other_clients(timeline: RequestTimeline) -> str:
    prompts, cost = timeline.traffic.prompts, timeline.step_cost
    tokens = prompts.tokens[prompts.after_s < timeline.edges[-1]].sum()
    seconds = timeline.seconds[State.OTHER_CLIENT_PREFILL].sum()
    evidence = (
        f"The engine counted {tokens:,.0f} prompt tokens that this run did not send, and our "
        f"requests stalled for {seconds:.1f} s during their prefill. "
    )
    if cost.is_ceiling:
        return evidence + "No step ran without them, so the gain is a rough figure."
    return evidence + f"An undisturbed step takes {cost.step_s * 1000:.1f} ms."


def _of_our_load(timeline: RequestTimeline) -> str:
    prefill_s = timeline.prefill_s[timeline.long_prompt].mean()
    return (
        f"The prefill of each long prompt of this load takes {prefill_s:.2f} s, and "
        "running streams wait for it. An undisturbed "
        f"step takes {timeline.step_cost.step_s * 1000:.1f} ms."
    )


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not (change := seen.change_with(State.OTHER_PREFILL)):
        return None
    now, usual = (one.per_s(one.computed_tokens) for one in (change.now, change.usual))
    return Candidate(
        f"The engine prefilled {now:,.0f} tokens a second, and normally {usual:,.0f}. That took "
        f"{change.now.per_s(change.more_prefill_s):.0%} of its time, for which streams waited.",
        _advice(seen, moved=True),
        culprit=f"prompts with {change.prefill_growth:.1f} times the usual tokens to compute",
    )


CAUSE = Cause(
    "prefill-interference",
    __doc__,
    Source.METRICS,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_watch, detect_in_pages, detect_in_log, detect_in_history),
    states=(State.LONG_PREFILL, State.OTHER_CLIENT_PREFILL, State.OTHER_PREFILL),
    remedy=remedy,
)
