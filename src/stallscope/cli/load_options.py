"""The options that describe a load: one for each field of `Load`.

The defaults here are only shown. `Load` has the real ones, and importing it would slow --help.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

from typer import Option

from stallscope.cli.options import completing
from stallscope.errors import InputError

if TYPE_CHECKING:
    from stallscope.load.options import Load


class _Option(NamedTuple):
    kind: type
    metavar: str
    help: str
    default: str | bool = False


_PANELS = {
    "When to send": {
        "concurrency": _Option(str, "N[,N...]", "Streams, a stage each; with --rate, a cap.", "1"),
        "rate": _Option(str, "PER_S[,...]", "Requests a second (open loop), a stage each."),
        "arrival": _Option(str, "KIND", "poisson, constant or bursty, with --rate.", "poisson"),
        "burstiness": _Option(float, "SHAPE", "Of bursty gaps; lower is burstier.", "0.25"),
        "ramp_to": _Option(float, "PER_S", "Go evenly from --rate to this during a stage."),
        "speed": _Option(float, "X", "Play a timed trace this many times as fast.", "1"),
        "time_unit": _Option(str, "UNIT", "Of a trace's times: s, ms, us, ns; none ignores them."),
        "requests": _Option(int, "N", "Requests in each stage."),
        "duration": _Option(float, "S", "Seconds that a stage sends.", "10, or a whole dataset"),
        "warmup": _Option(int, "N", "Requests sent first and not counted.", "bench 0, diagnose 1"),
    },
    "What to send": {
        "model": _Option(str, "NAME", "The model to ask for.", "the first listed"),
        "endpoint": _Option(str, "KIND", "chat or completions.", "chat"),
        "input_tokens": _Option(
            str, "LENGTH", "N, LOW-HIGH, normal:MEAN,SD or lognormal:MEAN,SD.", "32"
        ),
        "output_tokens": _Option(str, "LENGTH", "Tokens in an answer, in the same forms.", "32"),
        "prefix_tokens": _Option(int, "N", "Shared tokens before each prompt.", "0"),
        "prefixes": _Option(int, "N", "How many different shared prefixes.", "1"),
        "turns": _Option(int, "N", "Requests in a conversation; for a dataset, at most.", "1"),
        "think_time": _Option(float, "S", "Seconds between an answer and the next turn.", "0"),
        "dataset": _Option(Path, "FILE", "Text, CSV, JSON, ShareGPT, Parquet, bodies or a trace."),
        "column": _Option(str, "NAME[,...]", "The dataset's columns of a prompt.", "found by name"),
        "extra_body": _Option(str, "JSON", 'More request fields, such as {"temperature": 0.7}.'),
        "mix": _Option(Path, "FILE", "Named classes of requests, in TOML."),
        "tokenizer": _Option(Path, "PATH", "A local tokenizer.json, for exact lengths."),
        "cache": _Option(str, "MODE", "The server's prefix cache: auto, cold or warm.", "auto"),
        "seed": _Option(int, "N", "Fixes the prompts too.", "new words for each run"),
    },
    "Objective": {
        "slo": _Option(str, "LIMITS", "Such as ttft=500ms,tpot=50ms. Exit 1 if it is missed."),
        "slo_share": _Option(
            float, "SHARE", "The share of requests that must meet the SLO.", "0.95"
        ),
        "find_max_rate": _Option(bool, "", "Search for the highest rate that meets the SLO."),
    },
    "Client": {
        "timeout": _Option(float, "S", "Seconds that a request may go without a token.", "300"),
        "workers": _Option(int, "N", "Processes that send the load.", "1 for 256 streams"),
        "keep_alive": _Option(bool, "", "Reuse connections.", "on"),
        "ray": _Option(str, "ADDRESS|local", "Send and record from the hosts of this Ray cluster."),
    },
}

_CHOICES = {
    "arrival": ("poisson", "constant", "bursty"),
    "endpoint": ("chat", "completions"),
    "time_unit": ("s", "ms", "us", "ns", "none"),
    "cache": ("auto", "cold", "warm"),
}

_Number = TypeVar("_Number", int, float)


def parameters() -> list[inspect.Parameter]:
    def parameter(panel: str, name: str, option: _Option) -> inspect.Parameter:
        flags = (
            ["--" + name.replace("_", "-")] if option.kind is bool and not option.default else []
        )
        shown = Option(
            *flags,
            help=option.help,
            metavar=option.metavar or None,
            show_default=option.default,
            rich_help_panel=panel,
            autocompletion=completing(*_CHOICES[name]) if name in _CHOICES else None,
        )
        annotation: Any = Annotated[option.kind | None, shown]
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, default=None, annotation=annotation)

    return [parameter(panel, *item) for panel, items in _PANELS.items() for item in items.items()]


def make_load(given: dict[str, Any]) -> "Load":
    from stallscope.load.options import Load, parse_extra_body

    body = given["extra_body"]
    parsed: dict[str, Any] = {
        "concurrency": parse_numbers("concurrency", given["concurrency"], int),
        "rate": parse_numbers("rate", given["rate"], float),
        "extra_body": None if body is None else parse_extra_body(body),
    }
    return Load(**{name: value for name, value in (given | parsed).items() if value is not None})


def parse_numbers(
    option: str, text: str | None, number: Callable[[str], _Number]
) -> list[_Number] | None:
    try:
        return None if text is None else [number(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"--{option} takes numbers such as 4 or 1,2,4, not {text!r}") from error
