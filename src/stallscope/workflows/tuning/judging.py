"""What a validation's experiment says of its table."""

import bisect
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from msgspec.structs import replace

from stallscope.comparison.experiment_results import Status, VariantResult
from stallscope.comparison.intervals import contrast
from stallscope.comparison.metrics import Metric, of_known
from stallscope.comparison.samples import RunSample, StageSample
from stallscope.comparison.sentences import failed
from stallscope.comparison.stages import CONFIDENCE, judge, matching_stages, ratio_of
from stallscope.run.probe_tables import Setting
from stallscope.run.tuning import Table
from stallscope.tuning import messages
from stallscope.tuning.cutting import MARGIN, cut_back, cuts_for, cuts_for_memory, withdrawn
from stallscope.tuning.results import Backend, ServerLoad, Validation
from stallscope.workflows.experiment.runner import RunCache

STREAMS, PREFILL = "streams", "prefill"
_RAN = (Status.RESULT, Status.FAILING)

# The runs without the table, and those with it.
Sides = list[list[RunSample]]


def judge_table(table: Table, directory: Path, run_cache: RunCache) -> Validation:
    analysis = run_cache.analysis(directory)
    experiment, said = analysis.judge(), _said_in(directory / analysis.manifest.variants[1].folder)
    baseline, tuned, *others = experiment.variants
    result = Validation(
        run=directory.name, correctness=tuned.correctness, failures=_failures(baseline, tuned)
    )
    if error := experiment.error or _not_applied(tuned, said):
        return replace(result, error=error)
    worse = any(each.fails_more for each in tuned.comparisons.values())
    if baseline.status is Status.FAILING and tuned.status in _RAN and not worse:
        return replace(result, error="the server fails requests even without the table")
    if tuned.status is Status.FAILING:
        reason = "with it more of the server's requests failed"
        return replace(result, cuts=withdrawn(table.table, reason))
    if tuned.status is not Status.RESULT:
        return replace(result, cuts=withdrawn(table.table, _trouble(tuned)))

    def runs(workload: str, *variants: VariantResult) -> Sides:
        return [analysis.runs(variant.name, workload) for variant in variants]

    def loads_of(*pair: VariantResult) -> tuple[ServerLoad, ...]:
        return *_decodes(runs(STREAMS, *pair), _graphs(said)), _prefill(runs(PREFILL, *pair))

    def backend(other: VariantResult) -> Backend:
        error = None if other.status is Status.RESULT else other.reason or other.status
        ran = other.status in (Status.RESULT, Status.WRONG)
        return Backend(other.name, error, loads_of(tuned, other) if ran else ())

    loads = loads_of(baseline, tuned)
    # A start that compiles the model leaves less for the cache.
    before, after = (
        max(_setting(run, Setting.KV_TOKENS) or 0 for run in side)
        for side in runs(STREAMS, baseline, tuned)
    )
    kv_tokens = (before, after) if before and after else None
    cuts = (*cuts_for(table.table, loads), *cuts_for_memory(table, kv_tokens))
    return replace(
        result,
        loads=loads,
        gpu_memory_bytes=tuned.comparisons[PREFILL].metrics.get("gpu_memory_bytes"),
        kv_tokens=kv_tokens,
        backends=tuple(map(backend, others)),
        confirmed=tuple(_after(messages.CONFIRMED, said)),
        cuts=cuts,
        untested=tuple(
            str(one)
            for one in cut_back(table.table, cuts)
            if one.config and not any(one.holds(load.tokens) for load in loads)
        ),
    )


def _said_in(folder: Path) -> list[str]:
    """The plugin's lines in a variant's logs."""
    lines = []
    for log in sorted(folder.glob("server-*.log")):
        with log.open(encoding="utf-8", errors="replace") as stream:
            parts = (line.rstrip().partition(messages.PREFIX) for line in stream)
            lines += [prefix + rest for _, prefix, rest in parts if prefix]
    return list(dict.fromkeys(lines))


def _after(opening: str, said: list[str]) -> list[str]:
    return [line[len(opening) :].strip() for line in said if line.startswith(opening)]


def _graphs(said: list[str]) -> list[int]:
    words = " ".join(_after(messages.GRAPHS, said)).split()
    return sorted(int(word) for word in words if word.isdecimal())


def _not_applied(tuned: VariantResult, said: list[str]) -> str | None:
    bad = (messages.REFUSED, messages.NOT_FOLLOWED, messages.UNUSED)
    if line := next((line for line in said if line.startswith(bad)), None):
        return line.removeprefix(messages.PREFIX).strip()
    if tuned.status in (Status.NOT_APPLIED, Status.NOT_RUN):
        return (
            "no kernel ran with the table. Either no load reached its ranges, or the server does "
            "not load the plugin, as in a container or with VLLM_PLUGINS set"
        )
    return None


def _failures(baseline: VariantResult, tuned: VariantResult) -> str | None:
    clauses = [
        f"{failed('the', side.failures)} {how} the table"
        for how, side in (("with", tuned), ("without", baseline))
        if side.failures and side.failures.any
    ]
    if baseline.failure and baseline.failure.phase == "load":
        clauses.insert(0, "the server failed under load without the table")
    said = ", and ".join(clauses)
    return f"{said[0].upper()}{said[1:]}." if said else None


def _trouble(tuned: VariantResult) -> str:
    reason = (tuned.reason or "").rstrip(".")
    return f"with it the server {'is wrong, since' if tuned.correctness else 'broke,'} {reason}"


def _decodes(sides: Sides, graphs: list[int]) -> Iterator[ServerLoad]:
    slots = _setting(sides[0][0], "slots")
    for stage in matching_stages(sides):
        streams = stage[0][0].width
        batch = min(streams, slots or streams)
        padded = [*graphs, batch][bisect.bisect_left(graphs, batch)]
        yield _load(f"{streams} stream{'s' * (streams > 1)}", padded, "tpot_ms", stage)


def _prefill(sides: Sides) -> ServerLoad:
    (stage,), most = matching_stages(sides), _setting(sides[0][0], "step_tokens")
    prompt = int(np.nan_to_num(stage[0][0].served.prompt_tokens).max(initial=1))
    return _load("a long prefill", min(prompt, most or prompt), "ttft_ms", stage)


def _load(
    label: str, tokens: int, figure: str, stage: Sequence[Sequence[StageSample]]
) -> ServerLoad:
    """By the median request, since one that waits for Triton's compiler would decide a mean."""
    median = Metric(lambda served: of_known(getattr(served, figure), np.median))
    found = contrast(stage, (-1, 1), median, CONFIDENCE)
    before = (median.value(sample.served) for sample in stage[0])
    ratio = ratio_of(found, geometric_mean(before)) if found else None
    return ServerLoad(label, tokens, figure, ratio, judge(figure, ratio, MARGIN))


def _setting(run: RunSample, name: str) -> int | None:
    return int(value) if (value := run.reported.get(name, "")).isdecimal() else None
