"""The chat template adds many tokens to every prompt, and they are prefilled for each request.

A chat of one word after the load shows the template's length. It counts from 100 tokens, as far as
the prefix cache did not hold them. By default a load keeps its prompts out of that cache, so real
traffic may pay less; `--cache warm` shows that case.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.overheads import undo
from stallscope.engines.option_kinds import Kind, kind_of
from stallscope.timeline.costs.suspects import changed_in
from stallscope.timeline.state import State


def detect(seen: LoadEvidence) -> Candidate | None:
    if not (share := seen.timeline.share(State.TEMPLATE)):
        return None
    options = [one for one in changed_in(seen.run) if kind_of(one.name) is Kind.TEMPLATE]
    return Candidate(
        f"The chat template adds {seen.account.template_tokens:,.0f} tokens to each prompt, and "
        "they were prefilled for each request.",
        "Shorten the template and its system prompt. Where the prefix cache can hold them they "
        "cost less, which --cache warm would show.",
        ruled_out_reason=f"the template's prefill took {share:.0%} of request time",
        culprit=", ".join(map(str, options)) or "the chat template",
        changes=tuple(map(undo, options)),
    )


CAUSE = Cause(
    "long-template",
    __doc__,
    Source.LOAD,
    tested_on="llama.cpp",
    detectors=(detect,),
    states=(State.TEMPLATE,),
)
