"""Loads that a healthy server takes in its stride, each a few seconds long."""

from dataclasses import dataclass, replace
from random import Random

from stallscope.lab.cases.setup import LLAMA, VLLM, EngineName, ServerSpec, Setup
from stallscope.load.options import Load

_TEMPLATE_TOKENS = 30
_OPEN_LOOP_USE = 0.5


@dataclass(frozen=True)
class _Pace:
    """Round figures, which size the loads. No score depends on them."""

    step_s: float
    sequence_s: float
    prompt_token_s: float
    span_s: float
    output_tokens: tuple[int, int]


_PACES = {
    LLAMA: _Pace(0.004, 0.02, 0.005, span_s=3.5, output_tokens=(12, 24)),
    VLLM: _Pace(0.11, 0.01, 0.005, span_s=5.0, output_tokens=(8, 12)),
}


def draw_load(draws: Random, engine: EngineName) -> Setup:
    load = Load(
        endpoint=draws.choice(["chat", "completions"]),
        input_tokens=draws.randint(6, 24),
        output_tokens=draws.randint(*_PACES[engine].output_tokens),
        seed=draws.randrange(2**31),
        warmup=0,
    )
    setup = Setup(ServerSpec(engine), load, 0.0)
    if streams := draws.choice([1, 1, 1, 2, 2, 4, 4, 0]):
        return with_streams(setup, streams)
    rate = _OPEN_LOOP_USE / round_s(setup, 1)
    return with_rate(setup, rate).loading(arrival=draws.choice(["constant", "poisson"]))


def with_streams(setup: Setup, streams: int, least_rounds: int = 2) -> Setup:
    each_s = round_s(setup, streams)
    rounds = max(round(_PACES[setup.engine].span_s / each_s), least_rounds)
    setup = setup.loading(concurrency=streams, rate=None, requests=streams * rounds)
    return replace(setup, span_s=rounds * each_s)


def with_rate(setup: Setup, rate: float, requests: int = 4) -> Setup:
    setup = setup.loading(concurrency=None, rate=round(rate, 2), requests=requests)
    return replace(setup, span_s=requests / rate)


def round_s(setup: Setup, streams: int) -> float:
    """How long one request of each stream takes."""
    pace, load = _PACES[setup.engine], setup.load
    prompt = int(load.input_tokens) + _TEMPLATE_TOKENS * (load.endpoint == "chat")
    step_s = pace.step_s + pace.sequence_s * streams
    return streams * prompt * pace.prompt_token_s + int(load.output_tokens or 0) * step_s


def describe(load: Load) -> str:
    pace = f"{load.rate}/s {load.arrival}" if load.rate else f"{load.concurrency} stream(s)"
    return f"{load.requests} {load.endpoint} requests, {pace}"
