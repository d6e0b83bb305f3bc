"""The engines that stallscope knows, and how to tell which one a server runs."""

from collections.abc import Collection

from stallscope.engines import llamacpp, ollama, sglang, vllm
from stallscope.engines.engine import Advice, Engine
from stallscope.run.manifest import Server

WITH_METRICS = (vllm.ENGINE, llamacpp.ENGINE, sglang.ENGINE)
_EVERY = (*WITH_METRICS, ollama.ENGINE)
# What a server is called that answers for engines behind it.
PRODUCTION_STACK, WORKER_GATEWAY = ROUTERS = ("production-stack", "model-gateway")

OTHER = Engine(
    name="other",
    advice=Advice(
        enable_metrics="name the engine itself with --metrics URL, if it is "
        + " or ".join(engine.name for engine in WITH_METRICS),
        more_slots="raise the limit on parallel requests, in the server or in a proxy before it",
        smaller_prefill_steps="lower the number of prompt tokens that one step may take",
    ),
)


def engine_named(name: str) -> Engine:
    return next((engine for engine in _EVERY if engine.name == name), OTHER)


def advice_for(server: Server) -> Advice:
    engine = engine_named(server.engine)
    return engine.advise(engine.advice, server.settings)


def recognise(owners: Collection[str | None], metrics: bytes) -> Engine:
    for engine in _EVERY:
        if engine.owner in owners or any(
            name.encode() in metrics for name in engine.metrics.own_names
        ):
            return engine
    return OTHER
