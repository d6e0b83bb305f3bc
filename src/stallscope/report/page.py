"""A result as one HTML file that works offline."""

import jinja2
from plotly.offline import get_plotlyjs

from stallscope.analysis.overview import Overview
from stallscope.causes.results import Diagnosis, Measurement
from stallscope.report import sheets, wording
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
    return environment.get_template("page.html").render(
        result=result,
        diagnosis=result if isinstance(result, Diagnosis) else None,
        manifest=manifest,
        figure=timeline_figure(overview) if overview else None,
        plotly=get_plotlyjs() if overview else "",
        wording=wording,
        sheets=sheets,
        colours=COLOURS,
    )
