"""The command to run after each result: from a slow server to its cause, fix, proof and capacity.

A result does not say which load was sent, so that is read from its run's manifest. No manifest
holds a key.
"""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stallscope.comparison.experiment_results import Experiment, ProvedDiagnosis
from stallscope.comparison.regression_results import Gate
from stallscope.comparison.results import Comparison, Verdict
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.history.results import HistoryDiagnosis
from stallscope.diagnosis.prediction.results import Prediction
from stallscope.diagnosis.results import Diagnosis, Measurement
from stallscope.diagnosis.storage import Storage
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.verdict import Assessment
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.engines.catalogue import engine_named
from stallscope.errors import InputError
from stallscope.floors.results import Roofline
from stallscope.report.document import Detail, Section, Text
from stallscope.report.results import load_flags
from stallscope.run.checkup import Checkup
from stallscope.run.manifest import Manifest, SloMetric
from stallscope.run.stored import command_of, read_manifest

_USUAL_PORT = 8000
_SWEEP = "1,4,16,64"
_LEAST_WATCH_S, _MOST_WATCH_S = 10, 600
_CHECK_S, _CHECKED_REQUESTS = 120, 60
# The limits that are offered as an example, in times the latency of a nearly idle server.
_EXAMPLE_SLO: dict[SloMetric, int] = {"ttft": 4, "tpot": 3}


def sections(result: object) -> list[Section]:
    match result:
        case ProvedDiagnosis():
            return _capacity(result.proof.after.run)
        case HistoryDiagnosis():
            return _capacity(result.run) if _has_steps(result) else []
        case WatchDiagnosis():
            return _after_watch(result)
        case Diagnosis():
            return _after_diagnose(result) if result.url else _after_explain(result)
        case Measurement():
            return _after_bench(result)
        case TraceDiagnosis():
            return _after_trace(result)
        case Comparison():
            return _after_compare(result)
        case Experiment():
            return _after_experiment(result)
        case Prediction():
            return _after_predict(result)
        case Gate() if result.verdict in ("slower", "failing"):
            return _next("with B running, find the cause", ["diagnose", result.b])
        case Gate(verdict="pass"):
            return _next("with B running, see how much it can take", ["predict", result.b])
        case Storage():
            purpose = "see whether a program waits for this drive, with its process's id"
            return _next(purpose, ["watch", "--pid", "PID"])
        case Checkup(url=str(url)):
            return _next("send it a load and see where the time goes", ["diagnose", url])
        case Roofline():
            return _next("set a server's steps beside this floor", ["diagnose", _local_url("")])
    return []


def command(*words: str) -> str:
    return shlex.join(["stallscope", *words])


def as_argument(path: str) -> str:
    """Such that it cannot be taken for an option."""
    return f"./{path}" if path.startswith("-") else path


def _next(purpose: str, *commands: Sequence[str]) -> list[Section]:
    lines = [Text(command(*words), "command", private=True) for words in commands]
    return [Section(f"Next, {purpose}:", lines)]


def _capacity(run: str) -> list[Section]:
    return _next("see how much more it can take", ["predict", as_argument(run)])


def _and_compare(purpose: str, run: str, record: Sequence[str] | None) -> list[Section]:
    after = _beside(run)
    compare = ["compare", as_argument(run), after]
    if record is None:
        return _next(f"{purpose}, repeat your command with --out {after}, and compare", compare)
    return _next(f"{purpose}, and see what it gained", [*record, "--out", after], compare)


def _after_bench(result: Measurement) -> list[Section]:
    if result.error:
        return _next("check that the server answers", ["doctor", result.url])
    again = load_flags.again(manifest) if (manifest := _manifest(result.run)) else None
    words = ["diagnose", *again] if again else ["report", as_argument(result.run)]
    return _next("see where the time goes", words)


def _after_diagnose(result: Diagnosis) -> list[Section]:
    manifest = _manifest(result.run)
    record = ["diagnose", *again] if manifest and (again := load_flags.again(manifest)) else None
    start = ", start the server" if manifest and manifest.server.ready_after_s else ""
    if result.error:
        return _next("check that the server answers", ["doctor", result.url])
    if not result.findings:
        if result.cut_short and record:
            return _next("send the whole load", record)
        if result.assessment is Assessment.FAILING:
            return _and_compare("stop the failures", result.run, record)
        if result.assessment is Assessment.SLOW and not (result.slo and not result.slo.met):
            return _next("see what else could be recorded", ["doctor", result.url])
        return _capacity(result.run) if _has_steps(result) else _sweep(manifest)
    first, planned = result.findings[0], [one for one in result.remedies if one.plan]
    own = next((one for one in planned if one.cause == first.cause and one.has_command), None)
    others = [_experiment(one) for one in planned if one is not own]
    rest = Section("To test a fix by restarting the server", others, detail=Detail.SUMMARY)
    if own:
        title = "Next, restart the server with the fix, and measure it:"
        return [Section(title, [_experiment(own)]), rest]
    if "`stallscope tune`" in first.advice:
        return [*_next("search for faster kernels", ["tune", as_argument(result.run)]), rest]
    return [*_and_compare(f"make the change{start}", result.run, record), rest]


def _sweep(manifest: Manifest | None) -> list[Section]:
    if not (manifest and (requests := load_flags.of_requests(manifest)) is not None):
        return []
    words = ["bench", manifest.server.url, "--concurrency", _SWEEP, *requests]
    return _next("measure how much more it can take", words)


def _experiment(remedy: Remedy) -> Text:
    line = command("experiment", as_argument(remedy.plan or ""))
    return Text(line + " -- SERVER COMMAND" * (not remedy.has_command), "command", private=True)


def _after_watch(result: WatchDiagnosis) -> list[Section]:
    kept = [one for one in result.incidents if one.detail]
    worst = max(kept, key=lambda one: one.lost_seconds, default=None)
    # A job has no requests to compare.
    if result.findings and result.stages:
        seconds = min(max(round(result.coverage.watched_s), _LEAST_WATCH_S), _MOST_WATCH_S)
        is_alone = result.url and len(result.replicas) < 2
        record = ["watch", result.url, "--duration", str(seconds)] if is_alone else None
        return _and_compare("make the change", result.run, record)
    if worst and worst.detail and worst.detail != result.run:
        return _next("look at the costliest incident", ["report", as_argument(worst.detail)])
    if not result.url:
        return _next("see what else could be recorded", ["doctor"])
    return _next("send a load to see whether its speed is normal", ["diagnose", result.url])


def _after_explain(result: Diagnosis) -> list[Section]:
    if result.findings:
        compare = ["compare", as_argument(result.run), "after.txt"]
        return _next("make the change, save the same output as after.txt, and compare", compare)
    words = ["diagnose", _local_url(result.engine)]
    return _next("on the server's host and with its port, measure it under a load", words)


def _after_trace(result: TraceDiagnosis) -> list[Section]:
    if not result.run:
        return []
    run = as_argument(result.run)
    if result.findings:
        return _next(
            "make the change, profile into after/, and compare", ["compare", run, "after/"]
        )
    return _next("look through it in Perfetto", ["export", run, "--format", "perfetto"])


def _after_compare(result: Comparison) -> list[Section]:
    if not command_of(Path(b := result.b[-1])):
        return []
    before, after = _manifest(result.a[-1]), _manifest(b)
    if result.regression or result.failures[1].failing or not after:
        return _next("see where B's time goes", ["report", as_argument(b)])
    if result.verdict is not Verdict.INCONCLUSIVE or not before:
        return _capacity(b)
    workload = replace(before.workload, model=after.workload.model)
    if not (again := load_flags.again(replace(after, workload=workload))):
        return _next("see where B's time goes", ["report", as_argument(b)])
    is_alike = again == load_flags.again(after)
    more = _beside(b)
    sides = (",".join(map(as_argument, side)) for side in (result.a, [*result.b * is_alike, more]))
    purpose = "add runs to narrow the interval, such as" if is_alike else "send A's load to B"
    return _next(purpose, [after.command, *again, "--out", more], ["compare", *sides])


def _after_experiment(result: Experiment) -> list[Section]:
    compared = [(v.name, one) for v in result.variants for one in v.comparisons.values()]
    if won := next((one for name, one in compared if name == result.winner), None):
        return _next(
            f"see what is left to fix with {result.winner}", ["report", as_argument(won.b[-1])]
        )
    if compared:
        return _next(
            "see where the baseline's time goes", ["report", as_argument(compared[0][1].a[-1])]
        )
    return []


def _after_predict(result: Prediction) -> list[Section]:
    manifest, stage, slo = _manifest(result.fitted_on), result.stages[0], result.slo
    lengths = {"input-tokens": stage.input_length.asked, "output-tokens": stage.output_length.real}
    sizes = load_flags.flags({name: round(one.mean or 0) for name, one in lengths.items()})
    figures = result.check.figures if result.check else ()
    if result.check and any(x.figure == "e2e_ms.mean" and not x.within_interval for x in figures):
        purpose = "see where the time went in the load that the prediction missed"
        return _next(purpose, ["report", as_argument(result.check.run)])
    if not slo:
        idle = result.curve[0]
        limits = {n: float(f"{x * getattr(idle, f'{n}_ms'):.1g}") for n, x in _EXAMPLE_SLO.items()}
        changed = {
            name.replace("_", "-"): getattr(result.settings, name)
            for name in result.settings.__struct_fields__
            if getattr(result.settings, name) != getattr(result.recorded, name)
        }
        words = ["predict", as_argument(result.run), *sizes * (not result.own_requests)]
        words += [
            *load_flags.flags(changed),
            *load_flags.of_slo({n: ms for n, ms in limits.items() if ms}),
        ]
        return _next("find the greatest rate and the best settings within limits, such as", words)
    if not (slo.max_rate_per_s and manifest):
        return []
    if result.check:
        return _next("see where the time goes in its own traffic", ["watch", manifest.server.url])
    requests = load_flags.of_requests(manifest) if result.own_requests else None
    rate = float(f"{slo.max_rate_per_s:.3g}")
    seconds = max(_CHECK_S, round(_CHECKED_REQUESTS / rate))
    arrivals = load_flags.flags({"rate": rate, "duration": seconds})
    words = [
        "bench",
        manifest.server.url,
        *arrivals,
        *(sizes if requests is None else requests),
        *load_flags.of_slo(slo.limits_ms, slo.share),
    ]
    where = "the server" if result.settings == result.recorded else "a server with these changes"
    return _next(f"check that rate on {where}", words)


def _beside(run: str) -> str:
    """A free name for the next run, outside this one and any that holds it."""
    around = (one for one in reversed(Path(run).parents) if command_of(one))
    path = os.path.normpath(next(around, run))
    stem = re.sub(r"-after\d*$", "", str(Path(path).resolve()) if path.endswith(".") else path)
    names = (f"{stem}-after{number if number > 1 else ''}" for number in itertools.count(1))
    return as_argument(next(name for name in names if not os.path.lexists(name)))


def _has_steps(result: Measurement) -> bool:
    """What `predict` is fitted to: tokens that were timed as they were made."""
    return any(stage.tpot_ms.mean for stage in result.stages)


def _local_url(engine: str) -> str:
    return f"http://127.0.0.1:{engine_named(engine).port or _USUAL_PORT}"


def _manifest(run: str) -> Manifest | None:
    """Of a load."""
    try:
        manifest = read_manifest(Path(run), Manifest)
    except InputError:
        return None
    return manifest if manifest.command in ("bench", "diagnose") else None
