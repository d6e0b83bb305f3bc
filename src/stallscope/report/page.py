"""A result as one HTML file that works offline."""

from typing import TYPE_CHECKING

import jinja2

from stallscope.causes.results import Diagnosis, Measurement
from stallscope.causes.trace.results import TraceDiagnosis
from stallscope.report import experiment, inside, sheets, trace, tuning, wording
from stallscope.report.document import Document
from stallscope.run.manifest import Manifest
from stallscope.tuning.results import Tuning

if TYPE_CHECKING:
    from stallscope.analysis.overview import Overview


def render_page(result: Measurement, manifest: Manifest, overview: "Overview | None") -> str:
    from plotly.offline import get_plotlyjs

    from stallscope.report.chart import COLOURS, timeline_figure

    diagnosis = result if isinstance(result, Diagnosis) else None
    seconds = diagnosis.device_seconds if diagnosis else ()
    return _template("page.html").render(
        result=result,
        diagnosis=diagnosis,
        sections=inside.sections(diagnosis, brief=False) if diagnosis else [],
        next_steps=experiment.next_steps(diagnosis) if diagnosis else [],
        manifest=manifest,
        figure=timeline_figure(overview, seconds) if overview else None,
        plotly=get_plotlyjs() if overview else "",
        colours=COLOURS,
    )


def render_trace_page(result: TraceDiagnosis) -> str:
    return _template("trace.html").render(result=result)


def render_document(document: Document) -> str:
    return _template("document.html").render(document=document)


def render_tuning_page(result: Tuning) -> str:
    document = tuning.document(result, with_maps=False)
    return _template("tuning.html").render(result=result, document=document, tuning=tuning)


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stallscope.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"sheets": sheets, "trace": trace, "wording": wording}
    return environment.get_template(name)
