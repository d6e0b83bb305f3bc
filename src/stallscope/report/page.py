"""A result as one HTML file that works offline."""

import jinja2
from plotly.offline import get_plotlyjs

from stallscope.analysis.overview import Overview
from stallscope.causes.results import Diagnosis, Measurement
from stallscope.report import inside, sheets, wording
from stallscope.report.chart import COLOURS, timeline_figure
from stallscope.run.manifest import Manifest


def render_page(result: Measurement, manifest: Manifest, overview: Overview | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stallscope.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    diagnosis = result if isinstance(result, Diagnosis) else None
    seconds = diagnosis.device_seconds if diagnosis else ()
    return environment.get_template("page.html").render(
        result=result,
        diagnosis=diagnosis,
        sections=inside.sections(diagnosis, brief=False) if diagnosis else [],
        manifest=manifest,
        figure=timeline_figure(overview, seconds) if overview else None,
        plotly=get_plotlyjs() if overview else "",
        wording=wording,
        sheets=sheets,
        colours=COLOURS,
    )
