"""The options that commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stallscope.errors import InputError


def _load(help_text: str, metavar: str, default: str | bool = True) -> Any:
    return Option(help=help_text, metavar=metavar, show_default=default, rich_help_panel="Load")


Url = Annotated[str, Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")]
Model = Annotated[str | None, _load("The model to ask for.", "NAME", "the first listed")]
Endpoint = Annotated[str, _load("chat or completions.", "KIND")]
Concurrency = Annotated[
    str | None, _load("Streams, one stage each; with --rate, a cap on them.", "N[,N...]", "1")
]
Rate = Annotated[
    float | None, _load("Send this many requests a second (open loop).", "PER_S", False)
]
Arrival = Annotated[str, _load("poisson or constant, with --rate.", "KIND")]
Requests = Annotated[int | None, _load("Requests in each stage.", "N", False)]
Duration = Annotated[
    float | None, _load("Seconds that a stage sends.", "S", "10 without --requests")
]
InputTokens = Annotated[int, _load("Words in a prompt, about a token each.", "N")]
OutputTokens = Annotated[int, _load("Tokens in an answer.", "N")]
Warmup = Annotated[
    int | None, _load("Requests sent first and not counted.", "N", "bench 0, diagnose 1")
]
Seed = Annotated[int, _load("Fixes the prompts and the arrivals.", "N")]
Timeout = Annotated[float, _load("Seconds that a request may go without a token.", "S")]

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


def parse_concurrency(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(level) for level in text.split(",")]
    except ValueError as error:
        raise InputError(f"--concurrency takes numbers such as 4 or 1,2,4, not {text!r}") from error
