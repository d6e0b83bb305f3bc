"""A document as one HTML file. It loads nothing, and runs no script but its timeline's."""

import base64
import hashlib
from importlib import resources

import jinja2
import msgspec
from markupsafe import Markup

from stallscope.report.document import Detail, Document, InteractiveTimeline, walk
from stallscope.report.render.palette import HATCHES, Palette
from stallscope.report.render.prose import Prose, printable_lines

_SCRIPTS = ("drawing.js", "lanes.js", "request.js", "timeline.js")


def page(document: Document) -> str:
    document = document.select(Detail.FULL)
    timeline = next((b.data for b in walk(document) if isinstance(b, InteractiveTimeline)), None)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable_lines(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Unsorted: the order of a lane's layers is the order in which they are stacked.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = "".join(map(_asset, _SCRIPTS)) if timeline else ""
    environment.globals |= {
        "kind_of": lambda block: type(block).__name__,
        "hatches": HATCHES,
        "palette": Palette(),
        "prose": Prose(),
        "timeline": msgspec.to_builtins(timeline),
    }
    return environment.get_template("page.html").render(
        document=document,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")
