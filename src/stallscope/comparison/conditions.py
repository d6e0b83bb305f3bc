"""The conditions of a run, by name, and those in which runs differ."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.diagnosis.results import Diagnosis
from stallscope.run.manifest import Server, Workload
from stallscope.run.probe_tables import KernelWindow, Pause, PauseKind
from stallscope.run.reader import Run
from stallscope.run.tables import TrialRound
from stallscope.signals.settings import every_setting
from stallscope.timeline.state import State

Conditions = dict[str, str | float]

LOAD = "load."
OUTPUT_LENGTH, PROMPT_LENGTH = "real.output_tokens", "real.prompt_tokens"
IN_FLIGHT, BATCH, PROMPT_RATIO = "real.in_flight", "real.batch", "real.prompt_per_output_token"
UNCACHED = "real.uncached_prompt_tokens"

TEMPLATE_LENGTH, WEIGHT_BITS = "server.template_tokens", "server.weight_bits"
GRAPH_SHARE = "kernel.full_graph_share"
UNSET = "-"

NAMED_KERNELS = ("attention", "experts")
# How far a measured condition may differ: by a share of itself, or by an amount.
_TOLERANCES = {
    OUTPUT_LENGTH: (0.02, 0.0),
    PROMPT_LENGTH: (0.05, 1.0),
    **dict.fromkeys((IN_FLIGHT, BATCH, PROMPT_RATIO, UNCACHED), (0.05, 0.0)),
    TEMPLATE_LENGTH: (0.05, 1.0),
    WEIGHT_BITS: (0.01, 0.0),
    GRAPH_SHARE: (0.0, 0.1),
    "real.failed_share": (0.0, 0.0),
    "cache.prefix_hit_share": (0.0, 0.1),
    "cache.page_gib": (0.5, 0.0),
    "cache.page_fault_share": (0.0, 0.02),
}


class Difference(msgspec.Struct, frozen=True):
    """A side whose own runs differ has each of its values, with ` / ` between them."""

    name: str
    a: str
    b: str
    intended: bool


def conditions_of(run: Run, diagnosis: Diagnosis, seen: LoadEvidence | None) -> Conditions:
    every = (*_load(run.manifest.workload), *_real(diagnosis), *_server(run))
    every += (*_caches(run, diagnosis), *_observers(run, diagnosis), *_in_use(seen))
    return {name: value for name, value in every if value is not None}


def stated_conditions(server: Server, settings: Mapping[str, str]) -> Conditions:
    """Of a server that was not sent a load. A version that is not known is not taken to differ."""
    stated = {"server.engine": server.engine, "server.model": ", ".join(server.models)}
    stated["version.engine"] = f"{server.engine} {server.version}" if server.version else ""
    return {name: value for name, value in (*stated.items(), *_settings(server, settings)) if value}


def option_name(name: str) -> str:
    """The condition that a flag's long name, or a variable, goes by."""
    return f"setting.{name.lstrip('-').replace('-', '_')}"


def differences(
    a: Sequence[Conditions], b: Sequence[Conditions], intended: Collection[str]
) -> tuple[Difference, ...]:
    found = []
    for name in dict.fromkeys(name for conditions in (*a, *b) for name in conditions):
        sides = [[conditions.get(name, UNSET) for conditions in side] for side in (a, b)]
        if texts := (_measured(name, sides) if name in _TOLERANCES else _stated(sides)):
            found.append(Difference(name, *texts, intended=is_among(name, intended)))
    return tuple(found)


def is_among(name: str, given: Collection[str]) -> bool:
    """`slots`, `--slots`, `setting.slots` and `setting` all name `setting.slots`."""
    words = {word.strip().lstrip("-").replace("-", "_").lower() for word in given}
    return bool(words & {name.lower(), *name.lower().split(".")})


def _stated(sides: list[list[str | float]]) -> tuple[str, str] | None:
    a, b = (" / ".join(sorted(set(map(str, side)))) for side in sides)
    return (a, b) if len({*sides[0], *sides[1]}) > 1 else None


def _measured(name: str, sides: list[list[str | float]]) -> tuple[str, str] | None:
    known = [[value for value in side if not isinstance(value, str)] for side in sides]
    if not all(known):
        return None
    (a, b), (share, amount) = (sum(side) / len(side) for side in known), _TOLERANCES[name]
    return None if math.isclose(a, b, rel_tol=share, abs_tol=amount) else (f"{a:.4g}", f"{b:.4g}")


_Named = Iterator[tuple[str, str | float | None]]


def _load(workload: Workload) -> _Named:
    for name in ("arrival", "burstiness", "seed", "workers", "keep_alive", "tokenizer"):
        yield LOAD + name, _text(getattr(workload, name))
    for name in workload.stages[0].__struct_fields__ if workload.stages else ():
        values = [getattr(stage, name) for stage in workload.stages]
        yield LOAD + name, ",".join(map(str, dict.fromkeys(values))) if any(values) else None
    for spec in workload.classes:
        prefix = f"{LOAD}{spec.name}." if spec.name else LOAD
        fields = msgspec.structs.asdict(spec) | {"name": None, "requests": None}
        # The value of a field that may hold text is not stored.
        given = (k if v is None else f"{k}={v}" for k, v in sorted(spec.sampling.items()))
        fields["sampling"] = ", ".join(given) or None
        fields["dataset"] = spec.dataset and f"{spec.dataset.name} ({spec.dataset.crc32:08x})"
        yield from ((prefix + name, _text(value)) for name, value in fields.items())


def _real(diagnosis: Diagnosis) -> _Named:
    stages = diagnosis.stages
    for name, field in ((OUTPUT_LENGTH, "output_length"), (PROMPT_LENGTH, "input_length")):
        means = [mean for stage in stages if (mean := getattr(stage, field).real.mean)]
        yield name, sum(means) / len(means) if means else None
    failed = sum(stage.requests.failed for stage in stages)
    yield "real.failed_share", failed / max(failed + sum(s.requests.ok for s in stages), 1)
    yield "real.ending", "cut short" if diagnosis.cut_short else "complete"


def _server(run: Run) -> _Named:
    manifest, server = run.manifest, run.manifest.server
    yield from ((f"version.{name}", version) for name, version in manifest.versions.items())
    yield "version.engine", f"{server.engine} {server.version or ''}".strip()
    yield "server.url", server.url
    yield "server.model", manifest.workload.model
    yield "server.weight_bytes", server.weight_bytes and f"{server.weight_bytes:.0f}"
    yield from ((f"version.{name}", version) for name, version in server.libraries.items())
    if dense := manifest.model and manifest.model.dense:
        yield WEIGHT_BITS, dense.bits_per_parameter
    yield from _settings(server, every_setting(run))
    for name in ("system", "cpu_model", "cpus", "gpus"):
        value = getattr(manifest.hardware, name)
        yield f"host.{name}", (", ".join(value) or None) if name == "gpus" else str(value)


def _settings(server: Server, settings: Mapping[str, str]) -> _Named:
    for one in server.options or ():
        yield option_name(one.name), "set" if one.value is None else one.value or "on"
    yield from ((f"setting.{name}", value) for name, value in settings.items())


def _in_use(seen: LoadEvidence | None) -> _Named:
    """What the steps and the trials showed of the server."""
    if not seen:
        return
    yield TEMPLATE_LENGTH, seen.account.template_tokens if seen.run.tables[TrialRound] else None
    if (probed := seen.probed) and probed.device and (launches := probed.steps.launches):
        in_graph = launches.full_graph[probed.during & probed.batches.decoding]
        yield GRAPH_SHARE, float(in_graph.mean()) if len(in_graph) else None
    if kernels := probed and probed.slowdown.kernels:
        for kind, names in kernels.by_class().items():
            yield f"kernel.{kind}", kernels.longest(names) if kind in NAMED_KERNELS else None


def _caches(run: Run, diagnosis: Diagnosis) -> _Named:
    manifest = run.manifest
    yield "cache.prefix", manifest.caches.prefix.partition(":")[0]
    yield "cache.prefix_hit_share", diagnosis.prefix_cache.hit_share
    cached = re.search(r"(\d+\.\d+) GiB", manifest.caches.page)
    yield "cache.page_gib", float(cached[1]) if cached else None
    if total_s := sum(line.seconds for line in diagnosis.budget):
        paging_s = sum(line.seconds for line in diagnosis.budget if line.state is State.PAGING)
        yield "cache.page_fault_share", paging_s / total_s if cached else None
    yield "cache.compile", manifest.log.compile_cache if manifest.log else None
    yield "cache.warmup_requests", str(manifest.workload.warmup)
    compiled = any(line.state is State.COMPILING and line.seconds for line in diagnosis.budget)
    yield "cache.compiled_under_load", "yes" if compiled else None


def _observers(run: Run, diagnosis: Diagnosis) -> _Named:
    profiled = len(run.tables[KernelWindow]) or PauseKind.PROBE.value in run.column(Pause, "kind")
    # A server that was started for the run is stopped right after a window at its end.
    if run.manifest.server.ready_after_s is not None:
        profiled = profiled and any(window.trigger != "now" for window in run.rows(KernelWindow))
    yield "observer.command", run.manifest.command
    for name, on in (
        ("probe", diagnosis.steps),
        ("deep", run.manifest.deep),
        ("kernels", profiled),
    ):
        yield f"observer.{name}", "on" if on else None


def _text(value: object) -> str | None:
    return None if value is None else str(value)
