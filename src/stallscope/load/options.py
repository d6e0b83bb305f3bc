"""The load that a user asks for, checked before anything is sent."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from stallscope.errors import InputError
from stallscope.load.checks import (
    MAX_REQUESTS,
    MAX_SECONDS,
    MAX_TOKENS,
    MAX_WORKERS,
    check_choice,
    check_count,
    check_name,
    check_number,
)
from stallscope.load.lengths import parse_lengths
from stallscope.load.slo import parse_slo
from stallscope.run.manifest import POOLING, Arrival, CacheMode, Endpoint
from stallscope.run.quantities import NS_PER_UNIT

# Windows' select() takes 512 sockets.
MAX_IN_FLIGHT = 500 if sys.platform == "win32" else 10_000
MAX_RATE_PER_S = 100_000
_MAX_STAGES = 100
_MAX_TURNS = 1000
_MAX_INPUTS, _MAX_IMAGES = 2048, 64
_IMAGE_SIDE, _MAX_IMAGE_SIDE, _MAX_PIXELS = 512, 8192, 2**27
_IMAGE_SIZE = re.compile(r"([1-9]\d{0,4})(?:\s*[xX*]\s*([1-9]\d{0,4}))?")

PathLike = str | os.PathLike[str]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Load:
    """What to send. The defaults are one stream of short requests for ten seconds.

    Each value of `concurrency` or `rate` is one stage. Without `rate`, `concurrency` is the number
    of streams, each of which sends its next request when the last one ends; with `rate` it caps the
    requests in flight. A stage stops sending after `requests` or `duration` seconds, whichever
    comes first. The fields are the command's options, which docs/load.md describes.
    """

    model: str | None = None
    endpoint: Endpoint = "chat"
    stream: bool = True
    inputs: int | None = None
    images: int = 0
    image_size: int | str | None = None
    input_tokens: int | str = 32
    output_tokens: int | str | None = None
    prefix_tokens: int = 0
    prefixes: int = 1
    turns: int = 1
    think_time: float = 0.0
    dataset: PathLike | None = None
    column: str | None = None
    time_unit: str | None = None
    extra_body: Mapping[str, Any] | None = None
    mix: PathLike | Mapping[str, Mapping[str, Any]] | None = None
    tokenizer: PathLike | None = None
    cache: CacheMode = "auto"
    seed: int | None = None

    concurrency: int | Sequence[int] | None = None
    rate: float | Sequence[float] | None = None
    arrival: Arrival = "poisson"
    burstiness: float | None = None
    ramp_to: float | None = None
    speed: float | None = None
    requests: int | None = None
    duration: float | None = None
    warmup: int | None = None

    slo: str | None = None
    slo_share: float = 0.95
    find_max_rate: bool = False

    timeout: float = 300.0
    workers: int | None = None
    keep_alive: bool = True
    ray: str | None = None

    def __post_init__(self) -> None:
        _check_requests(self)
        _check_endpoint(self)
        _check_arrivals(self)
        check_number("slo-share", self.slo_share, 1)
        if self.slo is not None:
            parse_slo(self.slo, self.slo_share)
        if self.find_max_rate:
            _check_search(self)
        check_number("timeout", self.timeout, MAX_SECONDS)
        check_count("workers", self.workers, 1, MAX_WORKERS)
        check_name("ray", self.ray)


def listed(value: T | Sequence[T]) -> Sequence[T]:
    return value if isinstance(value, Sequence) else [value]


def parse_extra_body(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InputError(f"--extra-body must be a JSON object: {error}") from error


def parse_image_size(given: int | str | None) -> tuple[int, int]:
    match = _IMAGE_SIZE.fullmatch(str(_IMAGE_SIDE if given is None else given).strip())
    size = (int(match[1]), int(match[2] or match[1])) if match else None
    if not size or max(size) > _MAX_IMAGE_SIDE:
        raise InputError(
            f"--image-size must be WIDTHxHEIGHT or one side, in pixels up to {_MAX_IMAGE_SIDE:,}, "
            f"not {given!r:.40}"
        )
    return size


def _check_endpoint(load: Load) -> None:
    if not isinstance(load.stream, bool):
        raise InputError(f"stream must be true or false, not {load.stream!r:.40}")
    check_count("inputs", load.inputs, 1, _MAX_INPUTS)
    check_count("images", load.images, 0, _MAX_IMAGES)
    width, height = parse_image_size(load.image_size)
    if load.image_size is not None and not load.images:
        raise InputError("--image-size needs --images")
    if load.images and load.images * width * height > _MAX_PIXELS:
        raise InputError(f"a request's images may have {_MAX_PIXELS:,} pixels together at most")
    if load.images and load.endpoint in ("completions", *POOLING):
        raise InputError("--images needs --endpoint chat, responses or messages")
    if load.endpoint not in POOLING:
        if load.inputs:
            raise InputError("--inputs needs --endpoint embeddings or rerank")
    elif load.output_tokens is not None or load.turns > 1:
        option = "--turns" if load.turns > 1 else "--output-tokens"
        raise InputError(f"--endpoint {load.endpoint} generates nothing, so it takes no {option}")


def _check_requests(load: Load) -> None:
    check_name("model", load.model)
    check_name("column", load.column)
    if load.time_unit is not None:
        check_choice("time-unit", load.time_unit, (*NS_PER_UNIT, "none"))
        if load.dataset is None and load.mix is None:
            raise InputError("--time-unit needs a --dataset")
    check_choice("endpoint", load.endpoint, get_args(Endpoint))
    check_choice("cache", load.cache, get_args(CacheMode))
    parse_lengths("input-tokens", load.input_tokens)
    if load.output_tokens is not None:
        parse_lengths("output-tokens", load.output_tokens)
    check_count("prefix-tokens", load.prefix_tokens, 0, MAX_TOKENS)
    check_count("prefixes", load.prefixes, 1, MAX_IN_FLIGHT)
    check_count("turns", load.turns, 1, _MAX_TURNS)
    check_number("think-time", load.think_time, MAX_SECONDS, low=0)
    check_count("seed", load.seed, 0, 2**63 - 1)
    if not isinstance(load.extra_body, Mapping | None):
        raise InputError('--extra-body must be an object, such as {"temperature": 0.7}')
    if not isinstance(load.dataset, str | os.PathLike | None):
        raise InputError(f"--dataset must be a file's path, not {load.dataset!r}")


def _check_arrivals(load: Load) -> None:
    levels, rates = listed(load.concurrency), listed(load.rate)
    if not 1 <= len(levels) * len(rates) <= _MAX_STAGES:
        raise InputError(f"--concurrency and --rate must make 1 to {_MAX_STAGES} stages")
    for level in levels:
        check_count("concurrency", level, 1, MAX_IN_FLIGHT)
    for rate in rates:
        check_number("rate", rate, MAX_RATE_PER_S)
    check_choice("arrival", load.arrival, get_args(Arrival))
    check_number("burstiness", load.burstiness, 100, low=0.01)
    check_number("ramp-to", load.ramp_to, MAX_RATE_PER_S)
    check_number("speed", load.speed, 1_000_000)
    check_count("requests", load.requests, 1, MAX_REQUESTS)
    check_number("duration", load.duration, MAX_SECONDS)
    check_count("warmup", load.warmup, 0, MAX_REQUESTS)
    if load.burstiness and load.arrival != "bursty":
        raise InputError("--burstiness needs --arrival bursty")
    if load.rate is None and load.ramp_to:
        raise InputError("--ramp-to needs --rate, the rate to start from")
    if load.rate is None and load.arrival == "bursty" and not load.find_max_rate:
        raise InputError("--arrival bursty needs --rate")


def _check_search(load: Load) -> None:
    if load.slo is None:
        raise InputError("--find-max-rate needs --slo")
    if len(listed(load.rate)) * len(listed(load.concurrency)) > 1 or load.ramp_to:
        raise InputError("--find-max-rate chooses the stages itself; give one --rate to start at")


def paths_of(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))
