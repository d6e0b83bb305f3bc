"""The page of each kind of result."""

from stallscope.diagnosis.overview.whole import Overview
from stallscope.diagnosis.results import Diagnosis, Measurement
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.floors.results import Oversized, Roofline
from stallscope.report import experiment, fleet, inside, roofline, trace, tuning, watch
from stallscope.report.document import Document
from stallscope.report.pages import charts
from stallscope.report.pages.rendering import render
from stallscope.report.pages.watch import watch_chronicle
from stallscope.run.manifest import Manifest
from stallscope.run.saved import SavedManifest
from stallscope.tuning.results import Tuning


def render_page(result: Measurement, manifest: Manifest, overview: Overview | None) -> str:
    diagnosis = result if isinstance(result, Diagnosis) else None
    profile, step = diagnosis and diagnosis.profile, overview and overview.step
    return render(
        "load.html",
        result.model,
        overview.chronicle if overview else None,
        result=result,
        diagnosis=diagnosis,
        manifest=manifest,
        next_steps=experiment.next_steps(diagnosis) if diagnosis else [],
        cluster=fleet.sections(result, brief=False),
        sweeps=list(charts.sweeps(result.stages)),
        spreads=list(charts.spreads(overview.distributions, result.stages)) if overview else [],
        roofline=charts.roofline(*step) if step else None,
        sections=inside.sections(diagnosis, brief=False) if diagnosis else [],
        traced=trace.sections(profile.trace, brief=False) if profile else [],
    )


def render_trace_page(result: TraceDiagnosis) -> str:
    sections = trace.sections(result, brief=False)
    return render("diagnosis.html", trace.heading(result), result=result, sections=sections)


def render_watch_page(result: WatchDiagnosis) -> str:
    sections, chronicle = watch.sections(result, brief=False), watch_chronicle(result)
    return render(
        "diagnosis.html", watch.heading(result), chronicle, result=result, sections=sections
    )


def render_explained_page(result: Diagnosis, manifest: SavedManifest) -> str:
    files = ", ".join(filter(None, (*(page.file for page in manifest.pages), manifest.log_file)))
    title = f"{result.model or 'A server'} ({result.engine}), from {files}"
    sections = inside.sections(result, brief=False)
    return render("diagnosis.html", title, result=result, sections=sections)


def render_document(document: Document) -> str:
    return render("document.html", document.headline, document=document)


def render_roofline_page(result: Roofline | Oversized) -> str:
    document = roofline.document(result)
    plots = [charts.roofline(result)] if isinstance(result, Roofline) else []
    return render("document.html", result.model, document=document, plots=plots)


def render_tuning_page(result: Tuning) -> str:
    document, maps = tuning.document(result, with_maps=False), result.heat_maps
    return render("tuning.html", result.verdict, document=document, heat_maps=maps, tuning=tuning)
