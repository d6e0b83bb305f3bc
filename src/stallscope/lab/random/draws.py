"""Draws flags, variables and request fields from what an engine lists, each with another value."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import msgspec

from stallscope.engines.address import parse_address
from stallscope.engines.defaults import same_value
from stallscope.engines.option_kinds import Kind, kind_of, words_of
from stallscope.lab.random.options import EngineOption

# Never drawn: what reaches other hosts or programs, downloads, writes files, or takes the machine.
_UNSAFE = re.compile(
    r"ray|rpc|otlp|otel|telemetry|stats|mcp|proxy|tools?|server|serving|listen|http|api|rust|zmq|shm"
    r"|ipc|default|download|modelscope|s3|runai|remote|cloud|prio|mask|range|strict|numa|mlock"
    r"|affinity|bind|dump|profil|record|export|save|store|storage|disk|crash|plugins?|headless|rank"
    r"|nodes?|dist|disagg|parallel-size|[tpdec]p-|-[tpdec]p$|elastic|ep[dl]|hicache|hierarch|lmcache"
    r"|nixl|mooncake|nccl|flexkv|kv-(offloading|events|transfer)|cache-list|help|license|bash|list"
    r"|test|-ci|watchdog|subprocess|worker-num|workers|multiproc|fork|insecure|unsafe|pickle|gib|-gb"
    r"|bytes|space|stdin|exporter|publish|sidecar|router|gateway|socket|network|nic"
    r"|delete|clean|kill|shutdown|checkpoint-(engine|prepare)|external|linker|decoupled|p2p|mori|-lb"
    r"|(enable|detailed|request)-trace|trace-async|revert|docker|weight-cache|role"
)
# Besides the kinds that are known to move a step, only options with these words are about speed.
_ABOUT_SPEED = re.compile(
    r"prefill|decode|batch|chunk|poll|gc-|fp32|fp64|defrag|perf|cache-reuse|every-n|layout"
    r"|tokenizer|hidden-states|inference-mode"
)
# These cannot act on a dense text model on one device, or change what is asked of it.
_IRRELEVANT = re.compile(
    r"rocm|aiter|amd|hip|gfx|xpu|tpu|npu|hpu|mlx|musa|ascend|sm\d|trt|cutlass|cute|xla|dbo|all2all"
    r"|flashinfer|marlin|tilelang|deep|fp[48]|moe|expert|mla|dsa|nsa|mamba|ssm|gdn|kda|linear-attn"
    r"|dsv|glm|kimi|qwen|gemma|minimax|muse|inkling|spark|hrm|uocr|ocr|mhc|lora|mm-|-mm|image|video"
    r"|audio|media|vision|vit|asr|encoder|diffusion|dllm|embed|rerank|pool|draft|eagle|mtp|dflash"
    r"|yarn|rope|predict|max-(completion-|new-)?tokens|ignore-eos|stream|truncate|reasoning|beam"
    r"|continue|generation-prompt|canary|allreduce|all-reduce|symm|humming|opt-|safetensors"
    r"|sparse|index|ngram|speculative|max-(stop|num-bad|bad)|fuel|logo$|residual-sp|fla-|gemm-rs"
    # These act only at the start, or only beside another option.
    r"|compile-cache|standalone|aot|inspection|info-endpoint|tokenizer-(mode|init)|error-stack"
    r"|hold-(ttft|max)|offload(ing)?-(disable|max|backend|num|prefetch)|simple-kv|threshold-adaptive"
    r"|spec-(method|tokens)|kv-sharing|log-deltas|max-logprobs|cache-mb|sharded|parser-context"
    r"|aggregate|linear-backend"
)
_ONLY_ON_GPU, _ONLY_ON_CPU = re.compile(r"cuda|gpu|nv|triton"), re.compile(r"^cpu-")
_SMALL_WHOLE, _FRACTIONS = (0, 1, 2, 4, 16, 64), (0.05, 0.5, 0.9, 1.5)
_SCHEMA = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"type": "string"}, "minItems": 40}},
    "required": ["items"],
}
_TOOL = {"description": "Looks a record up in the catalogue by its name.", "parameters": _SCHEMA}
# No value of these can be drawn from a type.
OBJECTS: dict[str, Any] = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    "tools": [{"type": "function", "function": {"name": f"find_{n}", **_TOOL}} for n in range(4)],
    "logit_bias": {str(token): -1.0 for token in range(100, 400)},
    "stop": [f"never {number}" for number in range(4)],
}


@dataclass(frozen=True)
class Drawn:
    """A flag with its value, a variable, request fields, or else what `label` says.

    `names` are its spellings.
    """

    names: tuple[str, ...]
    flags: tuple[str, ...] = ()
    variable: str = ""
    fields: tuple[tuple[str, Any], ...] = ()
    label: str = ""

    def __str__(self) -> str:
        shown = (n if n in OBJECTS else f"{n}={value}" for n, value in self.fields)
        return " ".join((*self.flags, self.variable, *shown, self.label)).strip()


def drawable(options: Sequence[EngineOption], *, on_gpu: bool = False) -> list[EngineOption]:
    def may_draw(one: EngineOption) -> bool:
        words = " ".join(map(words_of, one.names))
        typed = one.is_switch or one.is_number or one.choices
        elsewhere = _ONLY_ON_CPU if on_gpu else _ONLY_ON_GPU
        excluded = any(pattern.search(words) for pattern in (_UNSAFE, _IRRELEVANT, elsewhere))
        kind = kind_of(one.names[0])
        about_speed = _ABOUT_SPEED.search(words) if kind is Kind.OTHER else kind is not Kind.INERT
        return bool(typed and about_speed and not excluded)

    return list(filter(may_draw, options))


def draw_option(draws: Random, option: EngineOption) -> Drawn:
    name, names = option.names[0], (*option.names, *option.negations)
    names += (option.variable,) if option.variable else ()
    is_on = option.default is not None and same_value(option.default, "1")
    value = str(int(not is_on)) if option.is_switch else _other_value(draws, option)
    if not name.startswith("-"):
        return Drawn(names, variable=f"{name}={value}")
    if option.variable and draws.random() < 0.3:
        return Drawn(names, variable=f"{option.variable}={value}")
    if option.is_switch:
        return Drawn(names, (option.negations[0] if is_on and option.negations else name,))
    return Drawn(names, (name, value))


def draw_field(draws: Random, option: EngineOption) -> Drawn:
    name = option.names[0]
    if name in OBJECTS:
        return Drawn((name,), fields=((name, OBJECTS[name]),))
    is_on = option.default is not None and same_value(option.default, "1")
    value = not is_on if option.is_switch else msgspec.json.decode(_other_value(draws, option))
    if name in ("logprobs", "top_logprobs"):
        both = ("logprobs", True), ("top_logprobs", draws.choice((1, 5, 20)))
        return Drawn(("logprobs", "top_logprobs"), fields=both)
    return Drawn((name,), fields=((name, min(value, 4) if name in ("n", "n_cmpl") else value),))


def list_fields(url: str) -> list[EngineOption]:
    """From the schema of the chat endpoint, or from llama.cpp's own defaults for a request."""
    address, found = parse_address(url), list[EngineOption]()
    if (reply := address.get("/openapi.json", 60)).status == 200:
        schemas = msgspec.json.decode(reply.body)["components"]["schemas"]
        for name, about in schemas["ChatCompletionRequest"]["properties"].items():
            types = {one.get("type") for one in about.get("anyOf", [about])}
            found += _field(name, about.get("default"), types)
    else:
        props = msgspec.json.decode(address.get("/props", 60).body)
        for name, default in props["default_generation_settings"]["params"].items():
            types = {{bool: "boolean", int: "integer", float: "number"}.get(type(default))}
            found += _field(name, default, types) if "." not in name else ()
    return [*drawable(found), *(EngineOption((name,)) for name in OBJECTS)]


def _field(name: str, default: object, types: set[str | None]) -> Iterator[EngineOption]:
    if "boolean" in types:
        yield EngineOption((name,), default=str(bool(default)), is_switch=True)
    elif types & {"integer", "number"}:
        number = default if isinstance(default, int | float) else 0
        text = str(float(number) if "number" in types else int(number))
        yield EngineOption((name,), default=text, is_number=True)


def _other_value(draws: Random, option: EngineOption) -> str:
    default = option.default or "0"
    values: Sequence[object] = option.choices
    if not values and "." in default:
        values = _FRACTIONS
    elif not values:
        size = int(default) if default.isdecimal() else 0
        values = (*_SMALL_WHOLE, size // 16, min(size * 4, 2**15))
    return str(draws.choice([v for v in values if not same_value(str(v), default)] or values))
