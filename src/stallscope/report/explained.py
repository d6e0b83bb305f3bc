"""The page of a diagnosis from saved files, which has no timeline and no load."""

from stallscope.causes.results import Diagnosis
from stallscope.report import inside
from stallscope.report.chart import COLOURS
from stallscope.report.page import _template
from stallscope.run.saved import SavedManifest


def render_explained_page(result: Diagnosis, manifest: SavedManifest) -> str:
    files = filter(None, (*(page.file for page in manifest.pages), manifest.log_file))
    return _template("explained.html").render(
        result=result,
        files=list(files),
        sections=inside.sections(result, brief=False),
        colours=COLOURS,
    )
