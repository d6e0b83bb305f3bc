"""Ollama. It has no /metrics, and runs each model in a child process from its first request on."""

from collections.abc import Iterator, Sequence

import msgspec

from stallscope.engines.engine import Advice, Engine, Fetch
from stallscope.engines.replies import Version, decoded
from stallscope.run.manifest import Server
from stallscope.run.startup import Amount, Setting


class _Model(msgspec.Struct):
    name: str
    size: Amount
    size_vram: Amount


class _Loaded(msgspec.Struct):
    models: list[_Model]


def _describe(server: Server, fetch: Fetch) -> Server:
    if reply := decoded(fetch("/api/version"), Version):
        return msgspec.structs.replace(server, version=reply.version[:100])
    return server


def _in_effect(command: Sequence[str], model: str, fetch: Fetch) -> Iterator[Setting]:
    if reply := decoded(fetch("/api/ps"), _Loaded):
        for loaded in reply.models:
            if loaded.name in (model, f"{model}:latest") and loaded.size > loaded.size_vram:
                share = 1 - loaded.size_vram / loaded.size
                # With nothing on a GPU, there may be none to fall back from.
                yield Setting("weights_on_cpu", f"{share:.0%}", None, share < 1, may_slow=True)


ENGINE = Engine(
    name="ollama",
    # The namespace of a model whose name has none.
    owner="library",
    advice=Advice(
        enable_metrics="Ollama has no /metrics, so its other clients are not seen",
        more_slots="raise OLLAMA_NUM_PARALLEL",
        smaller_prefill_steps="lower the model's num_batch",
        fewer_threads="lower the model's num_thread",
        all_on_gpu="Lower num_ctx or OLLAMA_NUM_PARALLEL, or set OLLAMA_KV_CACHE_TYPE=q8_0.",
        keep_resident="set the model's use_mmap to false",
    ),
    describe=_describe,
    in_effect=_in_effect,
)
