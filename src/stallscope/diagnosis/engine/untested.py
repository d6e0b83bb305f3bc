"""Settings that may be the limit although no time shows as lost. Each gain is a ceiling."""

from collections.abc import Iterator

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.knob_values import propose, thread_counts
from stallscope.diagnosis.findings import Remedy
from stallscope.engines.catalogue import engine_named
from stallscope.run.experiment import Change
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.settings import every_setting, number_in
from stallscope.timeline.state import State

_SMALL_STEP_TOKENS = 128


def untested_settings(seen: LoadEvidence) -> Iterator[Remedy]:
    knobs, settings = engine_named(seen.run.manifest.server.engine).knobs, every_setting(seen.run)
    timeline, host, threads = seen.timeline, seen.timeline.host, number_in(settings, "threads")
    if host and threads and not host.uses_accelerator and not host.quotas:
        cpus = len(host.cpus)
        gain = max(cpus / threads, threads / cpus)
        values = [(n, gain) for n in thread_counts(cpus) if n > threads or threads > cpus]
        tried = propose(knobs.threads, values, settings)
        yield Remedy("threads", tried.changes, tried.speedup or 1.0)
    prompt = min(float(np.median(prompt_sizes(timeline.requests))), _SMALL_STEP_TOKENS)
    small = [f for name, f in knobs.step_limits.items() if 0 < number_in(settings, name) < prompt]
    prefill_s = timeline.spent_s(State.PREFILL) + timeline.spent_s(State.LONG_PREFILL)
    if small and (share := float(prefill_s.sum()) / timeline.total_s) >= NOTICEABLE_SHARE:
        yield Remedy("step-tokens", (Change(drop=tuple(small)),), 1 / max(1 - share, 0.1))
