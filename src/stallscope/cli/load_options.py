"""The options that describe a load: one for each field of `Load`.

The defaults here are only shown. `Load` has the real ones, and importing it would slow --help.
"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stallscope.cli.commands import option, parse_numbers, switch
from stallscope.cli.options import client

if TYPE_CHECKING:
    from stallscope.load.options import Load

_when = partial(option, panel="When to send")
_what = partial(option, panel="What to send")
_slo = partial(option, panel="Objective")
_ARRIVAL = "poisson, constant or bursty, with --rate."
_TIME_UNIT = "Of a trace's times: s, ms, us, ns; none ignores them."
_LENGTH = "N, LOW-HIGH, normal:MEAN,SD or lognormal:MEAN,SD."
_ENDPOINTS = ("chat", "completions", "responses", "messages", "embeddings", "rerank")
_CACHE = "The server's prefix cache: auto, cold or warm."

LOAD = (
    _when("--concurrency", str, "N[,N...]", "Streams, a stage each; with --rate, a cap.", "1"),
    _when("--rate", str, "PER_S[,...]", "Requests a second (open loop), a stage each."),
    _when("--arrival", str, "KIND", _ARRIVAL, "poisson", choices=("poisson", "constant", "bursty")),
    _when("--burstiness", float, "SHAPE", "Of bursty gaps; lower is burstier.", "0.25"),
    _when("--ramp-to", float, "PER_S", "Go evenly from --rate to this during a stage."),
    _when("--speed", float, "X", "Play a timed trace this many times as fast.", "1"),
    _when("--time-unit", str, "UNIT", _TIME_UNIT, choices=("s", "ms", "us", "ns", "none")),
    _when("--requests", int, "N", "Requests in each stage."),
    _when("--duration", float, "S", "Seconds that a stage sends.", "10, or a whole dataset"),
    _when("--warmup", int, "N", "Requests sent first and not counted.", "bench 0, diagnose 1"),
    _what("--model", str, "NAME", "The model to ask for.", "the first listed"),
    _what("--endpoint", str, "KIND", f"{', '.join(_ENDPOINTS)}.", "chat", choices=_ENDPOINTS),
    _what("--stream/--no-stream", bool, None, "Stream the answers.", "on"),
    _what("--inputs", int, "N", "Texts in a request to embed or rerank.", "1; rerank 10"),
    _what("--images", int, "N", "Made-up images in each request.", "0"),
    _what("--image-size", str, "WxH", "Their size in pixels.", "512x512"),
    _what("--input-tokens", str, "LENGTH", _LENGTH, "32"),
    _what("--output-tokens", str, "LENGTH", "Tokens in an answer, in the same forms.", "32"),
    _what("--prefix-tokens", int, "N", "Shared tokens before each prompt.", "0"),
    _what("--prefixes", int, "N", "How many different shared prefixes.", "1"),
    _what("--turns", int, "N", "Requests in a conversation; for a dataset, at most.", "1"),
    _what("--think-time", float, "S", "Seconds between an answer and the next turn.", "0"),
    _what("--dataset", Path, "FILE", "Text, CSV, JSON, Parquet, or a trace's file or folder."),
    _what("--column", str, "NAME[,...]", "The dataset's columns of a prompt.", "found by name"),
    _what("--extra-body", str, "JSON", 'More request fields, such as {"temperature": 0.7}.'),
    _what("--mix", Path, "FILE", "Named classes of requests, in TOML."),
    _what("--tokenizer", Path, "PATH", "A local tokenizer.json, for exact lengths."),
    _what("--cache", str, "MODE", _CACHE, "auto", choices=("auto", "cold", "warm")),
    _what("--seed", int, "N", "Fixes the prompts too.", "new words for each run"),
    _slo("--slo", str, "LIMITS", "Such as ttft=500ms,tpot=50ms. Exit 1 if it is missed."),
    _slo("--slo-share", float, "SHARE", "The share of requests that must meet the SLO.", "0.95"),
    switch("--find-max-rate", "Search for the highest rate that meets the SLO.", "Objective"),
    client("--timeout", float, "S", "Seconds that a request may go without a token.", "300"),
    client("--workers", int, "N", "Processes that send the load.", "1 for 256 streams"),
    client("--keep-alive/--no-keep-alive", bool, None, "Reuse connections.", "on"),
    client("--ray", str, "ADDRESS|local", "Send and record from the hosts of this Ray cluster."),
)


def pop_load(given: dict[str, Any]) -> "Load":
    from stallscope.load.options import Load

    return Load(**pop_load_options(given))


def pop_load_options(given: dict[str, Any]) -> dict[str, Any]:
    from stallscope.load.options import parse_extra_body

    load = {each.name: given.pop(each.name) for each in LOAD if each.name in given}
    parsers: dict[str, Any] = {
        "concurrency": partial(parse_numbers, "--concurrency", number=int),
        "rate": partial(parse_numbers, "--rate", number=float),
        "extra_body": parse_extra_body,
    }
    return load | {name: parsers[name](load[name]) for name in parsers if name in load}
