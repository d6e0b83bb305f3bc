"""What the engine's own profiler showed, and how far it distorted the speed."""

import msgspec

from stallscope.diagnosis.results import Diagnosis, Profile
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.run.reader import Run
from stallscope.signals.latency import summarise_stages
from stallscope.signals.requests import read_requests


def with_profile(diagnosis: Diagnosis, rounds: Run, trace: TraceDiagnosis | None) -> Diagnosis:
    """`rounds` has the same few requests without the profiler, and then with it."""
    missed = list(map(str, rounds.manifest.missing))
    if trace is None:
        return msgspec.structs.replace(diagnosis, not_seen=(*diagnosis.not_seen, *missed))
    tpots_ms = [stage.tpot_ms.mean for stage in summarise_stages(rounds, *read_requests(rounds))]
    plain_ms, profiled_ms = [*tpots_ms, None, None][:2]
    slowdown = profiled_ms / plain_ms if plain_ms and profiled_ms else None
    warnings = diagnosis.warnings
    if trace.kernels:
        warnings += ("After a profile, launches stay slower until the server restarts.",)
    profile = Profile(plain_ms, profiled_ms, slowdown, trace)
    return msgspec.structs.replace(diagnosis, profile=profile, warnings=warnings)
