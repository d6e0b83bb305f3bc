"""The options that commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stallscope.errors import InputError


def _client(*flags: str, metavar: str, help_text: str, default: str | bool = False) -> Any:
    return Option(
        *flags, metavar=metavar, help=help_text, show_default=default, rich_help_panel="Client"
    )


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
Pid = Annotated[
    int | None,
    Option("--pid", metavar="PID", help="The server's process, if something else listens at URL."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="A new or empty directory.", show_default="under ./stallscope-runs"),
]
PageOut = Annotated[
    Path | None, Option(metavar="DIR", help="Where to write report.html.", show_default="RUN")
]
NoHtml = Annotated[bool, Option("--no-html", help="Do not write report.html.")]


def read_api_key(variable: str | None) -> str | None:
    if variable is not None and not os.environ.get(variable):
        # Not quoted, since people put the key itself here.
        raise InputError("--api-key-env takes the name of a variable, and that one is not set")
    return None if variable is None else os.environ[variable]


def parse_headers(lines: list[str]) -> dict[str, str]:
    if not all(":" in line for line in lines):
        raise InputError("--header takes a name, a colon and a value, as in 'X-Team: search'")
    headers: dict[str, str] = {}
    for name, _, value in (line.partition(":") for line in lines):
        name, value = name.strip().title(), value.strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
