"""A result and the conditions of its run, as Markdown for a bug report."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from stallscope.comparison.experiment_results import Experiment, Proof, ProvedDiagnosis
from stallscope.diagnosis.results import Diagnosis, Finding
from stallscope.diagnosis.trace.results import TraceDiagnosis, TraceFinding
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.report import experiment, sheets, trace, tuning, watch, wording
from stallscope.report.document import Document, markdown
from stallscope.report.sheets import Section, Sheet
from stallscope.report.startup import startup_sections
from stallscope.run.manifest import Manifest
from stallscope.tuning.results import Tuning
from stallscope.version import __version__

Result = Diagnosis | TraceDiagnosis | Experiment | Tuning

_MIN_SHARE = 0.005
# A gateway may take its key as a user name, in the path or in the query.
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^/\s?#]+)(?:[/?#]\S*[^\s.,;)])?")


def summary(result: Result, manifest: Manifest | None, versions: dict[str, str]) -> str:
    """`manifest` is that of a run that the result was measured in, if there is one."""
    if isinstance(result, Experiment):
        document = experiment.document(result)
    elif isinstance(result, Tuning):
        document = tuning.document(result, with_maps=False)
    else:
        document = Document(result.verdict, list(_sections(result)), result.warnings)
    facts = [*(_conditions(manifest) if manifest else ()), *_versions(versions)]
    conditions = Section("Conditions", lines=[f"{name}: {text}" for name, text in facts if text])
    sections = [_without_secrets(section) for section in (*document.sections, conditions)]
    warnings = tuple(map(_origins_only, document.warnings))
    return markdown(Document(_origins_only(document.headline), sections, warnings))


def _sections(result: Diagnosis | TraceDiagnosis) -> Iterator[Section]:
    findings: Sequence[Finding | TraceFinding] = result.findings
    for rank, finding in enumerate(findings, 1):
        lines = [*wording.explanation(finding), wording.prediction(finding)]
        cost = (
            watch.cost(result, finding)
            if isinstance(result, WatchDiagnosis)
            else wording.finding_heading(finding)
        )
        yield Section(f"{rank}. {finding.cause}: {cost}", lines=lines)
    if result.limit:
        yield Section("Limit", lines=[f"{result.limit.kind}; {result.limit.evidence}."])
    if isinstance(result, TraceDiagnosis):
        yield Section("Trace", lines=[trace.heading(result)])
        yield from trace.sections(result, brief=True)
    else:
        yield from _of_a_server(result)
    if result.ruled_out:
        yield Section("Ruled out", lines=[", ".join(item.cause for item in result.ruled_out)])
    if result.not_seen:
        yield Section("Not seen", lines=list(result.not_seen))


def _of_a_server(result: Diagnosis) -> Iterator[Section]:
    if result.error:
        yield Section("Error", lines=[result.error])
    if isinstance(result, ProvedDiagnosis):
        yield _proof(result.proof)
    if result.budget:
        yield _budget(result)
    if isinstance(result, WatchDiagnosis):
        yield Section("Watch", lines=[watch.heading(result)])
        yield from watch.sections(result, brief=True)
    elif result.stages:
        speed, detail, *objective = sheets.sheets(result)
        yield Section("Figures", speed, sheets.notes(result))
        yield Section("In detail", detail)
        if result.slo:
            yield Section("SLO", objective[0], [sheets.slo_sentence(result.slo)])
    yield from startup_sections(result.startup, brief=True)


def _budget(result: Diagnosis) -> Section:
    rows = [
        (f"{line.phase}: {line.state}", f"{line.seconds:.2f}", f"{share:.0%}")
        for line, share in wording.budget_rows(result.budget, _MIN_SHARE)
    ]
    shares = {"Unexplained": result.unexplained_share, "Replay error": result.replay_error}
    doubts = " ".join(f"{name}: {s:.1%}." for name, s in shares.items() if s is not None)
    sheet = Sheet(("Phase and state", "Seconds", "Share"), rows)
    return Section("Where the time went", sheet, [doubts] * bool(doubts))


def _proof(proof: Proof) -> Section:
    """Without the server's command, which may hold a key."""
    rows = [
        (
            step.change,
            f"{step.predicted_speedup:.2f}x",
            f"{step.measured.speedup:.2f}x" if step.measured else "-",
            "yes" if step.kept else "no",
        )
        for step in proof.steps
    ]
    return Section("Fixes tried", Sheet(("Change", "Predicted", "Measured", "Kept"), rows))


def _conditions(manifest: Manifest) -> Iterator[tuple[str, str]]:
    server, hardware, workload = manifest.server, manifest.hardware, manifest.workload
    yield "Server", " ".join(filter(None, (server.engine, server.version)))
    yield "Model", workload.model
    yield "Settings", ", ".join(f"{name} {value}" for name, value in server.settings.items())
    memory = f"{hardware.memory_bytes / 2**30:.0f} GiB"
    yield "Recorded on", f"{hardware.system}, {hardware.cpu_model}, {hardware.cpus} CPUs, {memory}"
    yield "GPUs", ", ".join(hardware.gpus)
    for spec in workload.classes:
        yield f"Load {spec.name}".strip(), wording.request_class(spec)
    if any(stage.rate_per_s for stage in workload.stages):
        yield "Arrivals", workload.arrival
    caches = msgspec.structs.asdict(manifest.caches)
    yield "Caches", "; ".join(f"{name}: {state}" for name, state in caches.items())


def _versions(versions: dict[str, str]) -> Iterator[tuple[str, str]]:
    yield "Recorded with", ", ".join(f"{name} {version}" for name, version in versions.items())
    yield "Analysed with", f"stallscope {__version__}"


def _without_secrets(section: Section) -> Section:
    sheet = section.sheet and Sheet(
        section.sheet.headings, [tuple(map(_origins_only, row)) for row in section.sheet.rows]
    )
    return Section(_origins_only(section.title), sheet, list(map(_origins_only, section.lines)))


def _origins_only(text: str) -> str:
    return _URL.sub(r"\1\2", text)
