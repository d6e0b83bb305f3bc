"""The engine prefills text that an earlier prompt held too, because its prefix cache is off or
evicts it, or because the prompts differ before that text.

It needs counts of cached tokens, in the answers or on `/metrics`. The first request with each
prefix does not count, nor does a difference of one block or 16 tokens, nor a load with `--cache
cold`. For a dataset whose prompts differ early, as with a time above a shared text, the evidence
gives the character at which they stop matching. That comes from its first 16 prompts, of which only
lengths are stored; a trace's `hash_ids` are not judged.

The prediction takes prefill to shrink with its tokens. That is too high for llama.cpp on a CPU with
flash attention, where 29 tokens behind a cached prefix took as long as all 233. The interval allows
for it.

In llama.cpp's log, it is a prompt of which 256 tokens or more matched its slot and were not reused.
"""

from dataclasses import replace

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import HistoryEvidence, LoadEvidence, LogEvidence
from stallscope.engines.knobs import Feature
from stallscope.run.tables import PromptMatch
from stallscope.signals.series import ratio
from stallscope.timeline.state import State
from stallscope.timeline.waste.prefix_misses import PrefixReuse
from stallscope.units import counted
from stallscope.whatif.gains import Gain


def detect(seen: LoadEvidence) -> Candidate | None:
    if not (reuse := seen.waste.reuse):
        return None
    share = seen.timeline.share(State.PREFIX_MISS)
    evidence, advice, culprit = "", "", None
    if reuse.displaced.sum() > reuse.missed.sum():
        evidence, advice, culprit = _prompts_differ_early(seen)
    elif reuse.missed.any():
        evidence, advice, culprit = _cache_misses(seen, reuse)
    return Candidate(
        evidence,
        advice,
        ruled_out_reason=f"prefill of shared tokens took {share:.0%} of request time"
        if reuse.shared.any() or reuse.displaced.any()
        else "this load's prompts share no prefix",
        uncertainty=lambda gain: _if_the_rest_is_slow(gain, seen, reuse),
        culprit=culprit,
    )


def _if_the_rest_is_slow(gain: Gain, seen: LoadEvidence, reuse: PrefixReuse) -> Gain:
    """An engine may prefill a few tokens behind a long prefix no faster than it decodes them."""
    timeline, cost = seen.timeline, seen.timeline.step_cost
    left = reuse.prompt - reuse.cached - reuse.missed - reuse.displaced
    slow_s = left * min(cost.slope_s + 2 * cost.slope_error_s, cost.step_s)
    spared_s = np.clip(timeline.prefill_s - slow_s, 0, timeline.cacheable_s).sum()
    share = float(ratio(spared_s, np.sum(timeline.cacheable_s)))
    return replace(gain, low=min(gain.low, 1 / (1 - share * (1 - 1 / gain.low))))


def _prompts_differ_early(seen: LoadEvidence) -> tuple[str, str, str]:
    same, later = (
        np.median(seen.run.column(PromptMatch, name))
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


def _cache_misses(seen: LoadEvidence, reuse: PrefixReuse) -> tuple[str, str, None]:
    hurt = reuse.missed > 0
    evidence = (
        f"{hurt.sum()} of {len(hurt)} prompts began with {reuse.shared[hurt].mean():,.0f} tokens "
        f"that the engine had prefilled before. Its cache stopped matching after "
        f"{reuse.cached[hurt].mean():,.0f} of them."
    )
    enable, enlarge = seen.advice.enable_prefix_cache, seen.advice.larger_prefix_cache
    if reuse.cached.any():
        advice = f"The cache works but evicts prefixes: {enlarge}."
    else:
        advice = f"Nothing was reused: {enable}. If it is on, {enlarge}."
    return evidence, f"{advice} With several replicas, send a prefix to the same one.", None


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    timeline, own = seen.timeline, seen.timeline.work.columns
    if not (hurt := timeline.lost_s(State.PREFIX_MISS) > 0).any():
        return None
    again = own["reread_tokens"][hurt]
    evidence = (
        f"{hurt.sum():,} of {counted(len(hurt), 'prompt')} began with {again.mean():,.0f} tokens "
        f"that the slot already held, {ratio(again.sum(), own['prompt_tokens'][hurt].sum()):.0%} "
        "of their length, and those were prefilled again."
    )
    advice = f"To reuse them, {seen.advice.enable_prefix_cache}."
    if timeline.deployment.no_rollback:
        evidence += " The model's sliding window or recurrent state cannot be rolled back."
        advice = (
            "For a sliding window, add --swa-full. For a recurrent model, keep more checkpoints "
            "(--ctx-checkpoints), and have the client send the earlier turns back unchanged."
        )
    share = timeline.share(State.PREFIX_MISS)
    return Candidate(evidence, advice, f"prefill of shared tokens took {share:.0%} of request time")


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not (change := seen.change_with(State.PREFIX_MISS)):
        return None
    now, usual = (1 - one.computed_tokens / one.prompt_tokens for one in (change.now, change.usual))
    return Candidate(
        f"The prefix cache had {now:.0%} of the prompts' tokens, and normally {usual:.0%}, though "
        "the prompts were no longer.",
        "Check whether the prompts began to differ early, as with a time in a system prompt, and "
        "whether the router still sends a prefix to the same replica. Else "
        f"{seen.advice.larger_prefix_cache}.",
        culprit=seen.restart,
    )


CAUSE = Cause(
    "prefix-cache-miss",
    __doc__,
    Source.LOAD,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect, detect_in_log, detect_in_history),
    states=(State.PREFIX_MISS,),
    settings=("prefix_caching",),
    feature=Feature.PREFIX_CACHING,
)
