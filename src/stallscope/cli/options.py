"""The options that commands share."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stallscope.errors import InputError


def completing(*choices: str) -> Callable[[], tuple[str, ...]]:
    return lambda: choices


def _in_panel(
    panel: str, *flags: str, help_text: str, default: str | bool = False, **more: Any
) -> Any:
    return Option(*flags, help=help_text, show_default=default, rich_help_panel=panel, **more)


_client = partial(_in_panel, "Client")
_inside = partial(_in_panel, "Looking inside")
_proving = partial(_in_panel, "Proving the fix")

Url = Annotated[str, Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")]
ApiKeyEnv = Annotated[
    str | None,
    _client(
        metavar="NAME",
        help_text="The variable that holds the API key.",
        default="STALLSCOPE_API_KEY",
    ),
]
Header = Annotated[
    list[str] | None,
    _client("--header", "-H", metavar="'NAME: VALUE'", help_text="One more header. Never stored."),
]
CaFile = Annotated[
    Path | None, _client(metavar="FILE", help_text="Trust these PEM certificates for https.")
]
Metrics = Annotated[
    str | None,
    Option("--metrics", metavar="URL", help="The engine's own /metrics, if a proxy sits at URL."),
]
Pid = Annotated[
    int | None,
    Option("--pid", metavar="PID", help="The server's process, if something else listens at URL."),
]
Log = Annotated[
    Path | None,
    _inside("--log", metavar="FILE", help_text="The server's log: its start-up and its settings."),
]
Command = Annotated[
    list[str] | None,
    Argument(
        metavar="-- SERVER COMMAND",
        help="Start this server, with the probe in vLLM or SGLang, and stop it afterwards.",
        show_default=False,
    ),
]
ReadyTimeout = Annotated[
    float | None,
    _inside(metavar="S", help_text="How long that server may take to answer.", default="1800"),
]
Deep = Annotated[
    bool,
    _inside("--deep", help_text="Record CUDA calls, scheduler switches and stacks. Needs root."),
]
Kernels = Annotated[
    str | None,
    _inside(
        metavar="after|stalls",
        autocompletion=completing("after", "stalls"),
        help_text="Have the probe record kernels for a few steps: after the load, or at stalls.",
    ),
]
Dcgm = Annotated[str | None, _inside(metavar="URL", help_text="Read this DCGM exporter too.")]
Profile = Annotated[
    bool, _inside("--profile", help_text="Afterwards, have vLLM's profiler trace a few requests.")
]
ProfileDir = Annotated[
    Path | None,
    _inside(metavar="DIR", help_text="Where its traces appear, if its command does not say."),
]
Prove = Annotated[
    bool,
    _proving("--prove", help_text="Restart that server with each fix, and keep those that help."),
]
TimeBudget = Annotated[
    float | None,
    _proving(metavar="S", help_text="Begin no trial that would end later.", default="1800"),
]
Ray = Annotated[
    str | None,
    Option("--ray", metavar="ADDRESS|local", help="Spread the work over this Ray cluster."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="A new or empty directory.", show_default="under ./stallscope-runs"),
]
PageOut = Annotated[
    Path | None, Option(metavar="DIR", help="Where to write report.html.", show_default="RUN")
]
DocumentsOut = Annotated[
    Path | None, Option(metavar="DIR", help="Write report.md and report.html there.")
]
NoHtml = Annotated[bool, Option("--no-html", help="Do not write report.html.")]
NoHtmlIgnored = Annotated[bool, Option("--no-html", help="No effect: there is no page.")]


def read_api_key(variable: str | None) -> str | None:
    if variable is not None and not os.environ.get(variable):
        # Not quoted, since people put the key itself here.
        raise InputError("--api-key-env takes the name of a variable, and that one is not set")
    return None if variable is None else os.environ[variable]


def check_after_dashes(command: list[str]) -> None:
    """A stray word, as in `--concurrency 1 4`, must not be run as a program."""
    if command and sys.argv[-len(command) - 1 :] != ["--", *command]:
        raise InputError(f"unexpected argument {command[0]!r}; a server's command goes after --")


def parse_headers(lines: list[str]) -> dict[str, str]:
    if not all(":" in line for line in lines):
        raise InputError("--header takes a name, a colon and a value, as in 'X-Team: search'")
    headers: dict[str, str] = {}
    for name, _, value in (line.partition(":") for line in lines):
        name, value = name.strip().title(), value.strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
