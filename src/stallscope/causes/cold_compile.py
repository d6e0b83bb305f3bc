"""The server compiles its model at the start, instead of loading the result from a cache.

The log says that vLLM compiled a graph. Keep the cache's directory across restarts.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import StartupEvidence
from stallscope.run.startup import Phase
from stallscope.signals.series import Range
from stallscope.timeline.assumptions import WARM_COMPILE
from stallscope.units import duration
from stallscope.whatif.gains import Savings

# At most, likely, and at least.
_LEFT_WHEN_WARM = (0.5, WARM_COMPILE.value, 0.07)


def detect(seen: StartupEvidence) -> Candidate | None:
    log = seen.log
    if not (compile_s := log.phases_s.get(Phase.COMPILE)):
        return None
    if log.compile_cache is None:
        return Candidate(undecided="The log does not say whether the compile came from its cache.")
    if log.compile_cache == "hit":
        return Candidate(ruled_out_reason="the compiled model came from the cache")
    cacheable_s = max(compile_s - (0 if log.tracing_cached else log.tracing_s or 0), 0)
    why = "since the cache had nothing for this model, version and settings"
    advice = f"A first start has to. If later ones do too, {seen.advice.keep_compile_cache}."
    if log.compile_cache == "disabled":
        why = "with the cache turned off"
        advice = f"Turn it on: {seen.advice.enable_compile_cache}."
    return Candidate(
        f"The model was compiled for {duration(compile_s)}, {why}.",
        advice,
        assumed=(WARM_COMPILE,),
        savings=Savings(Range(*(cacheable_s * (1 - left) for left in _LEFT_WHEN_WARM))),
    )


CAUSE = Cause(
    "cold-compile",
    __doc__,
    Source.LOG,
    tested_on="vLLM on a GPU",
    detectors=(detect,),
)
