"""The options that commands share."""

from functools import partial
from inspect import Parameter
from pathlib import Path

from stallscope.cli.commands import argument, option, switch

client = partial(option, panel="Client")
inside = partial(option, panel="Looking inside")


def launch(text: str) -> Parameter:
    return argument("launch", list[str] | None, "-- SERVER COMMAND", text)


def out(text: str) -> Parameter:
    return option("--out", Path, "DIR", text, "under ./stallscope-runs")


API_KEY_ENV = client(
    "--api-key-env", str, "NAME", "The variable that holds the API key.", "STALLSCOPE_API_KEY"
)
HEADER = client("--header -H", list[str], "'NAME: VALUE'", "One more header. Never stored.")
CA_FILE = client("--ca-file", Path, "FILE", "Trust these PEM certificates for https.")
CREDENTIALS = (API_KEY_ENV, HEADER, CA_FILE)
READY_TIMEOUT = inside(
    "--ready-timeout", float, "S", "How long that server may take to answer.", "1800"
)
RAY = option("--ray", str, "ADDRESS|local", "Spread the work over this Ray cluster.")
JSON = switch("--json", "Print one JSON document and nothing else.")
VERBOSE = switch("--verbose", "Print everything, not only one screen.")
MARKDOWN = switch("--markdown", "Print Markdown, for a pull request.")
METRIC = option("--metric", str, "NAME", "What the verdict is about.", default="e2e_ms")
OUT = out("A new or empty directory.")
DOCUMENTS_OUT = option("--out", Path, "DIR", "Write report.md and report.html there.")
NO_HTML = switch("--no-html", "Do not write report.html.")
NO_HTML_IGNORED = switch("--no-html", "No effect: there is no page.")
PRINTED = (JSON, VERBOSE)
NEW_RUN = (*PRINTED, OUT, NO_HTML)
