"""The changes of settings that would test each finding."""

from collections.abc import Iterator, Sequence

import numpy as np

from stallscope.causes import dials
from stallscope.causes.suspect import Case
from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.diagnosis.results import Finding, Remedy
from stallscope.engines.catalogue import engine_named
from stallscope.engines.knobs import Knobs, NumericKnob
from stallscope.engines.variables import SWITCHES
from stallscope.run.experiment import Change
from stallscope.signals.requests import prompt_sizes
from stallscope.signals.settings import every_setting
from stallscope.timeline.budget import spent_s
from stallscope.timeline.preemption import cache_ran_out
from stallscope.timeline.timeline import Activity

_SMALL_STEP_TOKENS = 128


def find_remedies(case: Case, findings: Sequence[Finding]) -> tuple[Remedy, ...]:
    knobs, settings = engine_named(case.run.manifest.server.engine).knobs, every_setting(case.run)
    remedies = (_remedy(case, finding, knobs, settings) for finding in findings)
    return tuple(remedy for remedy in remedies if remedy.changes)


def find_untested_settings(case: Case) -> Iterator[Remedy]:
    """Settings that may be the limit although no time shows as lost. Each gain is a ceiling."""
    knobs, settings = engine_named(case.run.manifest.server.engine).knobs, every_setting(case.run)
    host, threads = case.timeline.host, _number(settings, "threads")
    if host and threads and not host.uses_accelerator and not host.quotas:
        cpus = len(host.cpus)
        counts = [n for n in dials.thread_counts(cpus) if n > threads or threads > cpus]
        gain = max(cpus / threads, threads / cpus)
        yield _dialled("threads", knobs.threads, [(count, gain) for count in counts], settings)
    prompt = min(float(np.median(prompt_sizes(case.timeline.requests))), _SMALL_STEP_TOKENS)
    small = [
        flag for name, flag in knobs.step_limits.items() if 0 < _number(settings, name) < prompt
    ]
    reading_s = spent_s(case.timeline, Activity.PREFILL) + spent_s(
        case.timeline, Activity.LONG_PREFILL
    )
    if small and (share := case.share(reading_s)) >= NOTICEABLE_SHARE:
        yield Remedy("step-tokens", (Change(drop=tuple(small)),), 1 / max(1 - share, 0.1))


def _remedy(case: Case, finding: Finding, knobs: Knobs, settings: dict[str, str]) -> Remedy:
    cause, host = finding.cause, case.timeline.host
    if cause == "queueing" and not cache_ran_out(case.metrics):
        return _dialled(cause, knobs.slots, dials.slot_counts(case), settings)
    if cause == "kv-preemption":
        blocks = _number(settings, "num_gpu_blocks") * _number(settings, "block_size")
        sizes = dials.kv_sizes(case, _number(settings, "kv_tokens") or blocks)
        return _dialled(cause, knobs.kv_tokens, sizes, settings)
    if cause == "prefill-interference":
        sizes = dials.step_sizes(case)
        return _dialled(cause, knobs.step_tokens, sizes, settings, "longest_gap_ms")
    if cause == "thread-oversubscription" and host:
        counts = [(n, finding.predicted_speedup) for n in dials.thread_counts(len(host.cpus))]
        return _dialled(cause, knobs.threads, counts, settings)
    changes = [
        switch.change
        for switch in knobs.switches
        if switch.cause == cause
        and (switch.setting is None or switch.setting in settings)
        and (not switch.when or settings[switch.setting or ""] in switch.when)
    ]
    named = [name for name in SWITCHES if name in settings and name in finding.evidence]
    changes += [Change(env={name: "0"}) for name in named]
    return Remedy(cause, (sum(changes, Change()),) * bool(changes), finding.predicted_speedup)


def _dialled(
    cause: str,
    dial: NumericKnob,
    values: Sequence[tuple[int, float]],
    settings: dict[str, str],
    metric: str = "e2e_ms",
) -> Remedy:
    changes: list[Change] = []
    for value, _ in values:
        if (change := dial(value, settings)) and change not in changes:
            changes.append(change)
    return Remedy(cause, tuple(changes), max((gain for _, gain in values), default=1.0), metric)


def _number(settings: dict[str, str], name: str) -> int:
    text = settings.get(name, "")
    return int(text) if text.isdecimal() else 0
