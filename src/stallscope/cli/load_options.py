"""The options that describe a load: one for each field of `Load`, whose defaults they take."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from typer import Option

from stallscope.errors import InputError
from stallscope.load.options import Load, parse_extra_body


class _Option(NamedTuple):
    kind: type
    metavar: str
    help: str
    default: str | bool = True


_PANELS = {
    "When to send": {
        "concurrency": _Option(str, "N[,N...]", "Streams, a stage each; with --rate, a cap.", "1"),
        "rate": _Option(str, "PER_S[,...]", "Requests a second (open loop), a stage each."),
        "arrival": _Option(str, "KIND", "poisson, constant or bursty, with --rate."),
        "burstiness": _Option(float, "SHAPE", "Of bursty gaps; lower is burstier.", "0.25"),
        "ramp_to": _Option(float, "PER_S", "Go evenly from --rate to this during a stage."),
        "speed": _Option(float, "X", "Play a timed trace this many times as fast.", "1"),
        "requests": _Option(int, "N", "Requests in each stage."),
        "duration": _Option(float, "S", "Seconds that a stage sends.", "10, or a whole dataset"),
        "warmup": _Option(int, "N", "Requests sent first and not counted.", "bench 0, diagnose 1"),
    },
    "What to send": {
        "model": _Option(str, "NAME", "The model to ask for.", "the first listed"),
        "endpoint": _Option(str, "KIND", "chat or completions."),
        "input_tokens": _Option(str, "LENGTH", "N, LOW-HIGH, normal:MEAN,SD or lognormal:MEAN,SD."),
        "output_tokens": _Option(str, "LENGTH", "Tokens in an answer, in the same forms.", "32"),
        "prefix_tokens": _Option(int, "N", "Shared tokens before each prompt."),
        "prefixes": _Option(int, "N", "How many different shared prefixes."),
        "turns": _Option(int, "N", "Requests in a conversation; for a dataset, at most."),
        "think_time": _Option(float, "S", "Seconds between an answer and the next turn."),
        "dataset": _Option(Path, "FILE", "Text, CSV, JSON, ShareGPT, Parquet, bodies or a trace."),
        "column": _Option(str, "NAME", "The dataset's column of prompts.", "found by name"),
        "extra_body": _Option(str, "JSON", 'More request fields, such as {"temperature": 0.7}.'),
        "mix": _Option(Path, "FILE", "Named classes of requests, in TOML."),
        "tokenizer": _Option(Path, "PATH", "A local tokenizer.json, for exact lengths."),
        "cache": _Option(str, "MODE", "The server's prefix cache: auto, cold or warm."),
        "seed": _Option(int, "N", "Fixes the prompts too.", "new words for each run"),
    },
    "Objective": {
        "slo": _Option(str, "LIMITS", "Such as ttft=500ms,tpot=50ms. Exit 1 if it is missed."),
        "slo_share": _Option(float, "SHARE", "The share of requests that must meet the SLO."),
        "find_max_rate": _Option(bool, "", "Search for the highest rate that meets the SLO."),
    },
    "Client": {
        "timeout": _Option(float, "S", "Seconds that a request may go without a token."),
        "workers": _Option(int, "N", "Processes that send the load.", "1 for 256 streams"),
        "keep_alive": _Option(bool, "", "Reuse connections."),
    },
}

_Number = TypeVar("_Number", int, float)


def parameters() -> list[inspect.Parameter]:
    defaults = {field.name: field.default for field in dataclasses.fields(Load)}

    def parameter(panel: str, name: str, option: _Option) -> inspect.Parameter:
        flags = ["--" + name.replace("_", "-")] if defaults[name] is False else []
        shown = Option(
            *flags,
            help=option.help,
            metavar=option.metavar or None,
            show_default=option.default,
            rich_help_panel=panel,
        )
        annotation: Any = Annotated[option.kind | None, shown]
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, default=defaults[name], annotation=annotation)

    return [parameter(panel, *item) for panel, items in _PANELS.items() for item in items.items()]


def make_load(given: dict[str, Any]) -> Load:
    body = given["extra_body"]
    parsed: dict[str, Any] = {
        "concurrency": parse_numbers("concurrency", given["concurrency"], int),
        "rate": parse_numbers("rate", given["rate"], float),
        "extra_body": None if body is None else parse_extra_body(body),
    }
    return Load(**given | parsed)


def parse_numbers(
    option: str, text: str | None, number: Callable[[str], _Number]
) -> list[_Number] | None:
    try:
        return None if text is None else [number(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"--{option} takes numbers such as 4 or 1,2,4, not {text!r}") from error
