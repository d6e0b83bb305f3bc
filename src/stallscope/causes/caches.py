"""Shortcuts that fail: prompts that are read again, and drafts that cost more than they save."""

from dataclasses import replace

import numpy as np

from stallscope.causes.suspect import Case, Suspect
from stallscope.diagnosis.findings import duration
from stallscope.run.tables import PromptMatch
from stallscope.signals.series import ratio
from stallscope.timeline.budget import spent_s
from stallscope.timeline.state import Activity
from stallscope.timeline.waste.prefix_misses import Reuse
from stallscope.whatif.gains import Gain
from stallscope.whatif.replay import Fix

# A draft model also reads the prompts that are timed as plain steps, and those of the load.
_DRAFTER_DOUBT = 2.0


def prefix_cache_miss(case: Case) -> Suspect | None:
    if not (reuse := case.waste.reuse):
        return None
    lost_s = spent_s(case.timeline, Activity.REREADING)
    evidence, advice, culprit = "", "", None
    if reuse.displaced.sum() > reuse.missed.sum():
        evidence, advice, culprit = _prompts_differ_early(case)
    elif reuse.missed.any():
        evidence, advice, culprit = _engine_forgets(case, reuse)
    return Suspect(
        "prefix-cache-miss",
        Fix.CACHED_PREFIXES,
        lost_s,
        evidence,
        advice,
        alibi=f"reading shared tokens again took {case.share(lost_s):.0%} of request time"
        if reuse.alike.any() or reuse.displaced.any()
        else "this load's prompts share no prefix",
        doubt=lambda gain: _if_the_rest_is_slow(gain, case, reuse),
        culprit=culprit,
    )


def speculation_loss(case: Case) -> Suspect | None:
    if not (found := case.waste.speculation):
        return None
    drafts, comparison = found.drafts, None
    if found.plain_s:
        comparison = (
            f"{drafts.accepted / drafts.drafted:.0%} of {drafts.drafted:,.0f} drafted tokens were "
            f"accepted, and a token takes {duration(found.token_s)} where a plain step takes "
            f"{duration(found.plain_s)} at most"
        )
    return Suspect(
        "speculation-loss",
        Fix.NO_SPECULATION,
        spent_s(case.timeline, Activity.SPECULATING),
        evidence=f"Drafting and checking cost more than they save: {comparison}.",
        advice=f"For prompts like these, {case.advice.less_speculation}. Drafts fare better on "
        "real text than on random words, so check with --dataset.",
        alibi=comparison,
        doubt=lambda gain: gain.widened(_DRAFTER_DOUBT),
    )


def _if_the_rest_is_slow(gain: Gain, case: Case, reuse: Reuse) -> Gain:
    """An engine may read a few tokens behind a long prefix no faster than it decodes them."""
    timeline, cost = case.timeline, case.timeline.step_cost
    left = reuse.prompt - reuse.found - reuse.missed - reuse.displaced
    slow_s = left * min(cost.slope_s + 2 * cost.slope_error_s, cost.step_s)
    spared_s = np.clip(timeline.prefill_s - slow_s, 0, timeline.reread_s).sum()
    share = float(ratio(spared_s, np.sum(timeline.reread_s)))
    return replace(gain, low=min(gain.low, 1 / (1 - share * (1 - 1 / gain.low))))


def _prompts_differ_early(case: Case) -> tuple[str, str, str]:
    same, later = (
        np.median(case.run.column(PromptMatch, name))
        for name in ("matching_chars", "repeated_chars")
    )
    return (
        f"The dataset's prompts stop matching after {same:,.0f} characters, although "
        f"{later:,.0f} more after that are the same in them. A cache reuses only what comes before "
        "the first difference.",
        f"Move what varies at character {same + 1:,.0f}, such as a time, an id or a name, behind "
        "the text that the prompts share.",
        f"character {same + 1:,.0f} of the prompts",
    )


def _engine_forgets(case: Case, reuse: Reuse) -> tuple[str, str, None]:
    hurt = reuse.missed > 0
    evidence = (
        f"{hurt.sum()} of {len(hurt)} prompts began with {reuse.alike[hurt].mean():,.0f} tokens "
        f"that the engine had read before. Its cache stopped matching after "
        f"{reuse.found[hurt].mean():,.0f} of them."
    )
    enable, enlarge = case.advice.enable_prefix_cache, case.advice.larger_prefix_cache
    if reuse.found.any():
        advice = f"The cache works but loses prefixes: {enlarge}."
    else:
        advice = f"Nothing was reused: {enable}. If it is on, {enlarge}."
    return evidence, f"{advice} With several replicas, send a prefix to the same one.", None
