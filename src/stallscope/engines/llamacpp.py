"""The description of llama.cpp's `llama-server`, and what its API says about a server."""

import re
from typing import Annotated

import msgspec

from stallscope.engines.engine import Advice, Engine, Fetch, MetricNames, Series, Signal
from stallscope.engines.flags import flag_values
from stallscope.engines.knobs import UNIFIED, UNIFIED_TOKENS
from stallscope.engines.llamacpp_knobs import KNOBS
from stallscope.engines.replies import decoded, listed_models
from stallscope.engines.serving import Invocation, ServedModel
from stallscope.run.manifest import Count, Server
from stallscope.run.model import KV_BYTES
from stallscope.run.startup import Amount

# With these flags, a prefill is not one forward pass of the model as its file describes it.
_OTHER_STEPS = re.compile(
    r"--(spec-draft-(model|hf)|(model|hf-repo)-draft|fim-.*-spec|override-kv)|-(md|hfd|hfrd)"
)
_AUTOMATIC_SLOTS = 4
_OFF = ("0", "false", "off", "disabled")
# Bytes in a block of 32 elements.
_KV_BLOCKS = {"q4_1": 20, "iq4_nl": 18, "q5_0": 22, "q5_1": 24, "f16": 64, "bf16": 64, "f32": 128}
_KV_BYTES = KV_BYTES | {kind: size / 32 for kind, size in _KV_BLOCKS.items()}


class _Generation(msgspec.Struct):
    n_ctx: int


class _Props(msgspec.Struct):
    total_slots: Count
    default_generation_settings: _Generation
    build_info: str | None = None


class _Weights(msgspec.Struct):
    model_path: str


class _Shape(msgspec.Struct):
    n_vocab: Count
    n_embd: Count
    n_params: Annotated[int, msgspec.Meta(ge=1)]
    size: Amount | None = None


class _Model(msgspec.Struct):
    meta: _Shape


def _describe(server: Server, fetch: Fetch) -> Server:
    if props := decoded(fetch("/props"), _Props):
        server = msgspec.structs.replace(
            server,
            version=props.build_info,
            slots=props.total_slots,
            settings={"context_per_slot": str(props.default_generation_settings.n_ctx)},
        )
    if len(models := listed_models(fetch("/v1/models"), _Model)) == 1:
        shape = models[0].meta
        server = msgspec.structs.replace(server, weight_bytes=shape.size)
        if (share := shape.n_vocab * shape.n_embd / shape.n_params) < 1:
            server = msgspec.structs.replace(server, output_layer_share=share)
    return server


def _implied(server: Server) -> dict[str, str]:
    """Without a number of slots there are four that share one KV cache, whatever else is given.

    The API does not show it. Each slot then states the whole cache, or the model's context."""
    given = {one.name: one.value or "" for one in server.options or ()}
    counted = "--parallel" in given or server.settings.get("parallel", "").isdecimal()
    automatic = server.slots == _AUTOMATIC_SLOTS and not counted
    asked = given.get("--kv-unified", "0").lower() not in _OFF and "--no-kv-unified" not in given
    each, whole = server.settings.get("context_per_slot", ""), given.get("--ctx-size", "")
    if not ((automatic or asked) and each.isdecimal()):
        return {}
    tokens = max(int(size) for size in (each, whole) if size.isdecimal())
    return {UNIFIED_TOKENS: str(tokens)} | ({} if server.options is None else {UNIFIED: "on"})


def _serving(invocation: Invocation, fetch: Fetch) -> ServedModel | None:
    # Each flag has a variable, which the command line overrides.
    given = {
        "--" + name.removeprefix("LLAMA_ARG_").lower().replace("_", "-"): value
        for name, value in invocation.environment.items()
        if name.startswith("LLAMA_ARG_")
    } | flag_values(invocation.arguments)
    kinds = [given.get(f"-ct{side}") or given.get(f"--cache-type-{side}", "f16") for side in "kv"]
    in_use = {flag for flag, value in given.items() if value != "none"}
    if any(map(_OTHER_STEPS.fullmatch, in_use)) or not _KV_BYTES.keys() >= set(kinds):
        return None
    if not (weights := decoded(fetch("/props"), _Weights)):
        return None
    return ServedModel(
        weights.model_path,
        kv_element_bytes=sum(_KV_BYTES[kind] for kind in kinds) / 2,
        speculates=bool(in_use & {"--spec-type", "--spec-default"}),
    )


_STORED = (
    *("parallel", "threads", "threads_batch", "batch_size", "ubatch_size", "gpu_layers"),
    *("flash_attn", "cache_type_k", "cache_type_v", "cache_ram", "no_cache_prompt", "spec_type"),
)
_FLAGS = {f"--{name.replace('_', '-')}": name for name in _STORED}
_FLAGS |= {other: _FLAGS[flag] for other, flag in KNOBS.long_names.items() if flag in _FLAGS}

ENGINE = Engine(
    name="llama.cpp",
    ready_path="/health",
    owner="llamacpp",
    port=8080,
    advice=Advice(
        enable_metrics="start llama-server with --metrics",
        more_slots="raise --parallel (-np), and --ctx-size with it, since the slots share it",
        smaller_prefill_steps="lower --batch-size (-b)",
        fewer_threads="lower --threads (-t) and --threads-batch (-tb)",
        all_on_gpu="Raise --gpu-layers (-ngl), and lower --ctx-size if they do not fit.",
        keep_resident="start llama-server with --mlock or --no-mmap",
        enable_prefix_cache="send cache_prompt true, and drop --no-cache-prompt",
        larger_prefix_cache="raise --cache-ram, or --parallel to a slot for each prefix",
        less_speculation="lower --spec-draft-n-max, or use --spec-type none",
        faster_load="On a network file system, try --no-mmap.",
        more_connections="--threads-http in llama-server",
        bind_memory="start it under numactl --cpunodebind=N --membind=N, with --numa numactl",
    ),
    metrics=MetricNames(
        (
            Series(Signal.RUNNING, "llamacpp:requests_processing"),
            Series(Signal.WAITING, "llamacpp:requests_deferred"),
            Series(Signal.STEPS, "llamacpp:n_decode_total"),
            Series(Signal.COMPUTED_PROMPT_TOKENS, "llamacpp:prompt_tokens_total"),
            Series(Signal.OUTPUT_TOKENS, "llamacpp:tokens_predicted_total"),
            Series(Signal.PREFILL_TOTAL_S, "llamacpp:prompt_seconds_total"),
            Series(Signal.DECODE_TOTAL_S, "llamacpp:tokens_predicted_seconds_total"),
        )
    ),
    flags=_FLAGS,
    slots_setting="parallel",
    counting_fields={"timings_per_token": True},
    full_length_fields={"ignore_eos": True},
    cache_switch_field="cache_prompt",
    knobs=KNOBS,
    describe=_describe,
    implied=_implied,
    serving=_serving,
)
