"""Fills a template. A page loads nothing, and runs no script but its timeline's."""

import base64
import hashlib
from importlib import resources

import jinja2
import msgspec
from markupsafe import Markup

from stallscope.diagnosis.overview.whole import Chronicle
from stallscope.report import glossary, sheets, wording
from stallscope.report.pages.palette import HATCHES, Palette

_SCRIPTS = ("drawing.js", "lanes.js", "request.js", "timeline.js")


def render(template: str, title: str, chronicle: Chronicle | None = None, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The order of a lane's layers is the order in which they are stacked.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = "".join(map(_asset, _SCRIPTS)) if chronicle else ""
    environment.globals |= {
        "glossary": glossary,
        "sheets": sheets,
        "wording": wording,
        "hatches": HATCHES,
        "palette": Palette(),
        "chronicle": msgspec.to_builtins(chronicle),
    }
    return environment.get_template(template).render(
        title=title,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")


def _as_text(value: object) -> object:
    """Control characters could reorder the page's text, or act in a terminal that shows it."""
    return "\n".join(map(wording.printable, value.split("\n"))) if type(value) is str else value
