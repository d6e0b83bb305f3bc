"""Loads that a healthy server takes in its stride, each a few seconds long."""

from dataclasses import dataclass, replace
from random import Random

from stallscope.lab.cases.setup import GPU, LLAMA, SGLANG, VLLM, EngineName, ServerSpec, Setup
from stallscope.lab.gpu_servers import LARGE, SMALL
from stallscope.load.options import Load, listed

_TEMPLATE_TOKENS = 30
_GPU_SLOTS = 64


@dataclass(frozen=True)
class _Pace:
    """Round figures, which size the loads. No score depends on them."""

    step_s: float
    sequence_s: float
    prompt_token_s: float
    span_s: float
    output_tokens: tuple[int, int]
    input_tokens: tuple[int, int] = (6, 24)
    # 0 stands for an open loop.
    streams: tuple[int, ...] = (1, 1, 1, 2, 2, 4, 4, 0)
    open_loop_streams: float = 0.5
    open_loop_requests: int = 4


def _on_gpu(step_s: float, prompt_token_s: float, output_tokens: tuple[int, int]) -> _Pace:
    streams = (1, 1, 2, 4, 8, 8, 16, 0)
    return _Pace(step_s, 5e-5, prompt_token_s, 2.0, output_tokens, (32, 200), streams, 2.0, 14)


_PACES = {
    LLAMA: _Pace(0.004, 0.02, 0.005, span_s=3.5, output_tokens=(12, 24)),
    VLLM: _Pace(0.11, 0.01, 0.005, span_s=5.0, output_tokens=(8, 12)),
    SGLANG: _Pace(0.09, 0.01, 0.005, span_s=5.0, output_tokens=(8, 12)),
    SMALL: _on_gpu(0.0025, 5e-6, (64, 128)),
    LARGE: _on_gpu(0.0065, 2.5e-5, (32, 64)),
}


def draw_load(draws: Random, engine: EngineName) -> Setup:
    server = ServerSpec(engine)
    if engine == GPU:
        server = ServerSpec(engine, _GPU_SLOTS, model=draws.choice([SMALL, LARGE]))
    pace = _pace(server)
    load = Load(
        endpoint=draws.choice(["chat", "completions"]),
        input_tokens=draws.randint(*pace.input_tokens),
        output_tokens=draws.randint(*pace.output_tokens),
        seed=draws.randrange(2**31),
        warmup=0,
    )
    setup = Setup(server, load, 0.0)
    if streams := draws.choice(pace.streams):
        return with_streams(setup, streams)
    return _open_loop(setup).loading(arrival=draws.choice(["constant", "poisson"]))


def with_model(setup: Setup, model: str) -> Setup:
    """On a GPU, where the load is then sized anew. Other engines stay as they are."""
    if setup.engine != GPU:
        return setup
    setup = setup.serving(model=model)
    return _open_loop(setup) if setup.load.rate else with_streams(setup, streams_of(setup))


def streams_of(setup: Setup) -> int:
    return listed(setup.load.concurrency)[0] or 1


def with_streams(setup: Setup, streams: int, least_rounds: int = 2) -> Setup:
    each_s = round_s(setup, streams)
    rounds = max(round(_pace(setup.server).span_s / each_s), least_rounds)
    setup = setup.loading(concurrency=streams, rate=None, requests=streams * rounds)
    return replace(setup, span_s=rounds * each_s)


def with_rate(setup: Setup, rate: float, requests: int = 4) -> Setup:
    setup = setup.loading(concurrency=None, rate=round(rate, 2), requests=requests)
    return replace(setup, span_s=requests / rate)


def round_s(setup: Setup, streams: int) -> float:
    """How long one request of each stream takes."""
    pace, load = _pace(setup.server), setup.load
    prompt = int(load.input_tokens) + _TEMPLATE_TOKENS * (load.endpoint == "chat")
    each_s = pace.step_s + pace.sequence_s * streams
    return streams * prompt * pace.prompt_token_s + int(load.output_tokens or 0) * each_s


def step_s(setup: Setup) -> float:
    return _pace(setup.server).step_s


def describe(setup: Setup) -> str:
    load, model = setup.load, setup.server.model
    pace = f"{load.rate}/s {load.arrival}" if load.rate else f"{load.concurrency} stream(s)"
    return f"{load.requests} {load.endpoint} requests{model and ' to '}{model}, {pace}"


def _open_loop(setup: Setup) -> Setup:
    pace = _pace(setup.server)
    return with_rate(setup, pace.open_loop_streams / round_s(setup, 1), pace.open_loop_requests)


def _pace(server: ServerSpec) -> _Pace:
    return _PACES[server.model or server.engine]
