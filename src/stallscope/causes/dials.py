"""For a setting with a range, the few values that the replay finds worth a restart."""

import numpy as np

from stallscope.causes.suspect import Case
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.series import Level
from stallscope.timeline.timeline import Activity
from stallscope.whatif.replay import Fix

# A smaller value that comes this near to the best is as good, and takes less memory.
_AS_GOOD = 1.03
_KV_ROOM = 1.15
# In steps of 16, llama.cpp on a CPU read a prompt six times as slowly.
_LEAST_STEP_TOKENS = 64


def slot_counts(case: Case) -> list[tuple[int, float]]:
    """With the speedup of each: the replay's best, and enough for all, since a batch's cost is
    only estimated."""
    slots = case.timeline.admission.slots
    counts = _doubling(slots.count, _most_in_flight(case)) if slots else []
    chosen = {_best(case, Fix.ENOUGH_SLOTS, counts, 0), _enough(case, counts)} if counts else set()
    return [
        (count, case.predictor.speedup(Fix.ENOUGH_SLOTS, slots=count)) for count in sorted(chosen)
    ]


def kv_sizes(case: Case, now_tokens: int) -> list[tuple[int, float]]:
    """Tokens for as many of the larger requests as gain from running together."""
    requests, slots = case.timeline.requests, case.run.manifest.server.slots
    each = np.quantile(prompt_sizes(requests) + requests.tokens, 0.9) * _KV_ROOM
    most = min(_most_in_flight(case), slots or np.inf)
    fix = Fix.ENOUGH_KV | Fix.ENOUGH_SLOTS
    count = _best(case, fix, _doubling(int(now_tokens // each), int(most)) or [int(most)], -2)
    tokens = max(int(count * each), now_tokens * 3 // 2)
    gain = max(case.predictor.speedup(fix, slots=count), case.predictor.speedup(Fix.ENOUGH_KV))
    return [(tokens, gain)]


def step_sizes(case: Case) -> list[tuple[int, float]]:
    """With how many times shorter the longest gap gets. Without an SLO on it, four times."""
    timeline, slo = case.timeline, case.run.manifest.workload.slo
    ours = prompt_sizes(timeline.requests)[timeline.long_prompt].sum()
    tokens = ours + timeline.traffic.prompts.tokens.sum()
    kinds = (Activity.LONG_PREFILL, Activity.OTHERS_PREFILL)
    reading_s = sum(float(timeline.seconds[kind].sum()) for kind in kinds)
    gap_s, step_s = np.nan_to_num(timeline.requests.longest_gap_s).mean(), timeline.step_cost.step_s
    if not (tokens and reading_s):
        return []
    allowed_s = slo.limits_ms.get("chunk_gap", 0) / 1000 if slo else 0
    fitting = max(((allowed_s or gap_s / 4) - step_s) * tokens / reading_s, _LEAST_STEP_TOKENS)
    size = 2 ** int(np.log2(fitting))
    sizes = sorted({size, max(size // 2, _LEAST_STEP_TOKENS)}, reverse=True)
    gains = [(size, float(gap_s / (step_s + size * reading_s / tokens))) for size in sizes]
    return [(size, gain) for size, gain in gains if gain > 1]


def thread_counts(cpus: int) -> list[int]:
    """Half of the CPUs may be siblings of the others, or be needed by the client."""
    return sorted({cpus, max(cpus // 2, 1)}, reverse=True)


def _most_in_flight(case: Case) -> int:
    requests = case.timeline.requests
    ours = Level.of_intervals(requests.sent_s, requests.last_s).at(requests.sent_s).max()
    theirs = case.timeline.traffic.occupancy.others_at(case.timeline.edges[:-1])
    return int(ours * requests.choices.max() + np.max(theirs, initial=0))


def _doubling(above: int, most: int) -> list[int]:
    return [count for count in (*(2**n for n in range(most.bit_length())), most) if count > above]


def _best(case: Case, fix: Fix, counts: list[int], slope_errors: float) -> int:
    """The least that meets the SLO as well as any, and among those is about as fast as any."""
    slo = case.run.manifest.workload.slo
    played = {n: case.predictor.replayed(fix, slope_errors=slope_errors, slots=n) for n in counts}
    wanted = min(max(one.within_slo for one in played.values()), slo.share if slo else 1)
    allowed = {n: one for n, one in played.items() if one.within_slo >= wanted}
    least_s = min(one.e2e_s for one in allowed.values())
    return min(n for n, one in allowed.items() if one.e2e_s <= _AS_GOOD * least_s)


def _enough(case: Case, counts: list[int]) -> int:
    """The least with which next to no time is spent waiting for a slot."""
    played = ((n, case.predictor.replayed(Fix.ENOUGH_SLOTS, slots=n)) for n in counts)
    return next(
        (n for n, one in played if one.slot_wait_s <= (_AS_GOOD - 1) * one.e2e_s), counts[-1]
    )
