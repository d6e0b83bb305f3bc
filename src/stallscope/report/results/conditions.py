"""What a run was recorded on and with, for its page and for a bug report."""

from collections.abc import Iterator, Mapping

from stallscope.report.document import Detail, Items, Section
from stallscope.run.manifest import Manifest, RequestClass
from stallscope.run.saved import SavedManifest
from stallscope.units import counted
from stallscope.version import __version__


def section(manifest: Manifest | SavedManifest | None, versions: Mapping[str, str]) -> Section:
    facts: list[tuple[str, str]] = []
    if isinstance(manifest, Manifest):
        facts += _of_a_load(manifest)
    elif manifest:
        facts.append(("Files", ", ".join(manifest.files)))
    facts.append(("Recorded with", _pairs(versions)))
    facts.append(("Analysed with", f"stallscope {__version__}"))
    known = [(name, text) for name, text in facts if text]
    return Section("Conditions", [Items(known)], detail=Detail.SUMMARY)


def _of_a_load(manifest: Manifest) -> Iterator[tuple[str, str]]:
    server, hardware, workload = manifest.server, manifest.hardware, manifest.workload
    yield "Server", " ".join(filter(None, (server.engine, server.version)))
    if server.ready_after_s:
        yield "Started", f"by stallscope, and ready after {server.ready_after_s:.1f} s"
    yield "Libraries", _pairs(server.libraries)
    yield "Model", workload.model
    yield "Settings", _pairs(server.settings)
    memory = f"{hardware.memory_bytes / 2**30:.0f} GiB"
    yield "Recorded on", f"{hardware.system}, {hardware.cpu_model}, {hardware.cpus} CPUs, {memory}"
    yield "GPUs", ", ".join(hardware.gpus)
    for spec in workload.classes:
        yield f"Load {spec.name}".strip(), _request_class(spec)
    if any(stage.rate_per_s for stage in workload.stages):
        yield "Arrivals", workload.arrival
    if workload.stages:
        yield "Seed", "none: new prompts each time" if workload.seed is None else str(workload.seed)
    yield "Prefix cache", manifest.caches.prefix
    yield "Page cache", manifest.caches.page
    yield "Compile cache", manifest.caches.compile


def _pairs(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _request_class(spec: RequestClass) -> str:
    parts = [
        f"{spec.dataset.name} ({spec.dataset.rows} rows)"
        if spec.dataset
        else f"{spec.endpoint}, {spec.input_tokens} tokens in",
        f"{spec.output_tokens} out" if spec.output_tokens else "",
        f"{counted(spec.prefixes, 'prefix')} of {spec.prefix_tokens}" if spec.prefix_tokens else "",
        f"{spec.turns} turns, {spec.think_s:g} s apart" if spec.turns > 1 else "",
        *(name if value is None else f"{name} {value:g}" for name, value in spec.sampling.items()),
    ]
    return ", ".join(filter(None, parts))
