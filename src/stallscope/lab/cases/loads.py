"""Loads of a few seconds that do not overload a healthy server."""

from dataclasses import dataclass, replace
from random import Random

from stallscope.lab.cases.setup import GPU, LLAMA, SGLANG, VLLM, EngineName, ServerSpec, Setup
from stallscope.lab.gpu_servers import LARGE, SMALL
from stallscope.load.options import Load, listed

_TEMPLATE_TOKENS = 30
_GPU_SLOTS = 64


@dataclass(frozen=True)
class _Speeds:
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


def _on_gpu(step_s: float, prompt_token_s: float, output_tokens: tuple[int, int]) -> _Speeds:
    streams = (1, 1, 2, 4, 8, 8, 16, 0)
    return _Speeds(step_s, 5e-5, prompt_token_s, 2.0, output_tokens, (32, 200), streams, 2.0, 14)


_SPEEDS = {
    LLAMA: _Speeds(0.004, 0.02, 0.005, span_s=3.5, output_tokens=(12, 24)),
    VLLM: _Speeds(0.11, 0.01, 0.005, span_s=5.0, output_tokens=(8, 12)),
    SGLANG: _Speeds(0.09, 0.01, 0.005, span_s=5.0, output_tokens=(8, 12)),
    SMALL: _on_gpu(0.0025, 5e-6, (64, 128)),
    LARGE: _on_gpu(0.0065, 2.5e-5, (32, 64)),
}


def draw_load(rng: Random, engine: EngineName) -> Setup:
    server = ServerSpec(engine)
    if engine == GPU:
        server = ServerSpec(engine, _GPU_SLOTS, model=rng.choice([SMALL, LARGE]))
    speeds = _speeds(server)
    load = Load(
        endpoint=rng.choice(["chat", "completions"]),
        input_tokens=rng.randint(*speeds.input_tokens),
        output_tokens=rng.randint(*speeds.output_tokens),
        seed=rng.randrange(2**31),
        warmup=0,
    )
    setup = Setup(server, load, 0.0)
    if streams := rng.choice(speeds.streams):
        return with_streams(setup, streams)
    return _open_loop(setup).with_load(arrival=rng.choice(["constant", "poisson"]))


def with_model(setup: Setup, model: str) -> Setup:
    """On a GPU, where the load is then sized anew. Other engines stay as they are."""
    if setup.engine != GPU:
        return setup
    setup = setup.with_server(model=model)
    return _open_loop(setup) if setup.load.rate else with_streams(setup, streams_of(setup))


def streams_of(setup: Setup) -> int:
    return listed(setup.load.concurrency)[0] or 1


def with_streams(setup: Setup, streams: int, min_rounds: int = 2) -> Setup:
    each_s = round_s(setup, streams)
    rounds = max(round(_speeds(setup.server).span_s / each_s), min_rounds)
    setup = setup.with_load(concurrency=streams, rate=None, requests=streams * rounds)
    return replace(setup, span_s=rounds * each_s)


def with_rate(setup: Setup, rate: float, requests: int = 4) -> Setup:
    setup = setup.with_load(concurrency=None, rate=round(rate, 2), requests=requests)
    return replace(setup, span_s=requests / rate)


def round_s(setup: Setup, streams: int) -> float:
    """How long one request of each stream takes."""
    speeds, load = _speeds(setup.server), setup.load
    prompt = int(load.input_tokens) + _TEMPLATE_TOKENS * (load.endpoint == "chat")
    each_s = speeds.step_s + speeds.sequence_s * streams
    return streams * prompt * speeds.prompt_token_s + int(load.output_tokens or 0) * each_s


def step_s(setup: Setup) -> float:
    return _speeds(setup.server).step_s


def describe(setup: Setup) -> str:
    load, model = setup.load, setup.server.model
    arrivals = f"{load.rate}/s {load.arrival}" if load.rate else f"{load.concurrency} at once"
    return f"{load.requests} {load.endpoint} requests{model and ' to '}{model}, {arrivals}"


def _open_loop(setup: Setup) -> Setup:
    speeds = _speeds(setup.server)
    return with_rate(setup, speeds.open_loop_streams / round_s(setup, 1), speeds.open_loop_requests)


def _speeds(server: ServerSpec) -> _Speeds:
    return _SPEEDS[server.model or server.engine]
