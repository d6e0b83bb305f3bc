"""Drafting and verifying tokens costs more than the accepted drafts save, so a token takes longer
than it would without speculative decoding.

A token is compared with a plain step. On a CPU, that step comes from prompts of 2 and 10 tokens,
sent after the load. A draft model prefills those too, so the loss is understated and a small one is
missed. On a GPU it is the probe's step up to its sampler and drafter; without the probe, a warning
says that the drafts were not weighed. Under a load, it is not judged while other clients use the
engine.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import HistoryEvidence, LiveEvidence, LogEvidence
from stallscope.causes.base.logged import slowed
from stallscope.engines.knobs import Feature
from stallscope.timeline.state import State
from stallscope.units import duration

# A draft model also prefills the prompts that are timed as plain steps, and those of the load.
_DRAFTER_DOUBT = 2.0
_NOT_WEIGHED = (
    "The server drafts tokens. No plain step was seen, so whether that pays is not known."
)


def detect(seen: LiveEvidence) -> Candidate | None:
    if not (found := seen.waste.speculation):
        return None
    drafts, comparison = found.drafts, None
    if found.plain_s:
        comparison = (
            f"{drafts.accepted / drafts.drafted:.0%} of {drafts.drafted:,.0f} drafted tokens were "
            f"accepted, and a token takes {duration(found.token_s)} where a plain step takes "
            f"{duration(found.plain_s)} at most"
        )
    return Candidate(
        f"Drafting and verifying cost more than they save: {comparison}.",
        f"For prompts like these, {seen.advice.less_speculation}. Drafts fare better on "
        "real text than on random words, so check with --dataset.",
        ruled_out_reason=comparison,
        warning=None if found.plain_s else _NOT_WEIGHED,
        uncertainty=lambda gain: gain.widened(_DRAFTER_DOUBT),
    )


def detect_in_log(seen: LogEvidence) -> Candidate | None:
    if not (found := seen.timeline.slowness) or found.state is not State.SPECULATING:
        return None
    fact = f"Only {seen.timeline.deployment.accepted_share:.0%} of the drafts are accepted."
    advice = f"For prompts like these, {seen.advice.less_speculation}."
    return slowed(seen, State.SPECULATING, fact, advice)


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not (change := seen.change_with(State.SPECULATING)):
        return None
    now, usual = (one.tokens / one.sequences for one in (change.now, change.usual))
    return Candidate(
        f"Fewer drafts were accepted: a step gave each stream {now:.2f} tokens, and normally "
        f"{usual:.2f}.",
        f"Find which prompts were new. For such prompts, {seen.advice.less_speculation}.",
    )


CAUSE = Cause(
    "speculation-loss",
    __doc__,
    Source.METRICS,
    tested_on="llama.cpp, vLLM on a GPU",
    detectors=(detect, detect_in_log, detect_in_history),
    states=(State.SPECULATING,),
    feature=Feature.SPECULATION,
)
