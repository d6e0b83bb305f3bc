"""SGLang's effective settings, from `/server_info`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import msgspec

from stallscope.engines.attention import OTHER, attention_backend
from stallscope.engines.engine import Fetch
from stallscope.engines.flags import flag_values
from stallscope.engines.replies import decoded
from stallscope.engines.serving import Invocation, ServedModel, served_with
from stallscope.run.manifest import Server
from stallscope.run.startup import Setting

_NUMBERS = {
    "max_total_num_tokens": "kv_tokens",
    **{n: n for n in ("chunked_prefill_size", "page_size", "tp_size", "pp_size", "dp_size")},
    "mem_fraction_static": "mem_fraction_static",
}
# Stands for `cuda_graph_config.decode.backend`, which outranks the older switches.
DECODE_GRAPHS = "cuda_graph_backend_decode"
# The setting, its values with and without the switch, and the switches that turn it off.
_SWITCHES = (
    ("cuda_graphs", "none", "on", ("disable_cuda_graph", "disable_decode_cuda_graph")),
    ("async_scheduling", "off", "on", ("disable_overlap_schedule",)),
    ("prefix_caching", "off", "on", ("disable_radix_cache",)),
)
# With any other value, a step is not one forward pass of the named model.
_PLAIN_STEPS = {
    **dict.fromkeys(("speculative_draft_model_path", "dllm_algorithm"), ""),
    **dict.fromkeys(("revision", "download_dir"), ""),
    **dict.fromkeys(("pp_size", "dp_size", "attn_dp_size", "attn_cp_size", "dcp_size"), "1"),
    "json_model_override_args": "{}",
    "cpu_offload_gb": "0",
}


class _MemoryGib(msgspec.Struct):
    weight: float = 0.0
    kvcache: float = 0.0


class _Scheduler(msgspec.Struct):
    effective_max_running_requests_per_dp: Annotated[int, msgspec.Meta(ge=1, le=2**20)]
    memory_usage: _MemoryGib = msgspec.field(default_factory=_MemoryGib)


class _Schedulers(msgspec.Struct):
    internal_states: Annotated[list[_Scheduler], msgspec.Meta(max_length=2**10)]


def settings_of(arguments: Mapping[str, str]) -> Iterator[Setting]:
    """`arguments` are SGLang's resolved server arguments, as Python prints them."""
    if (backend := arguments.get("attention_backend", "None")) != "None":
        yield Setting("attention_backend", attention_backend(backend))
    for name, off, on, switches in _SWITCHES:
        values = {arguments.get(switch) for switch in switches}
        if name == "cuda_graphs" and arguments.get("device") == "cpu":
            continue
        if name == "cuda_graphs" and arguments.get(DECODE_GRAPHS, "None") != "None":
            values = {str(arguments[DECODE_GRAPHS] == "disabled")}
        if values & {"True", "False"}:
            yield Setting(name, off if "True" in values else on, may_slow="True" in values)
    if re.fullmatch(r"[1-9]\d{0,5}", gib := arguments.get("cpu_offload_gb", "0")):
        yield Setting("weights_on_cpu", f"{gib} GiB", may_slow=True)


def describe(server: Server, fetch: Fetch) -> tuple[Server, list[str]]:
    """Also returns its command line, which may hold secrets."""
    given = _arguments(info := _info(fetch))
    schedulers = (decoded(info, _Schedulers) or _Schedulers([])).internal_states
    settings = {
        name: given[theirs]
        for theirs, name in _NUMBERS.items()
        if re.fullmatch(r"-?\d{1,12}(\.\d{1,20})?", given.get(theirs, ""))
    }
    memory = schedulers[0].memory_usage if schedulers else _MemoryGib()
    if memory.weight > 0 and memory.kvcache > 0:
        settings["kv_share_of_static"] = f"{memory.kvcache / (memory.weight + memory.kvcache):.2g}"
    slots = sum(scheduler.effective_max_running_requests_per_dp for scheduler in schedulers)
    version = given.get("version", "")[:100] or None
    server = msgspec.structs.replace(
        server, version=version, slots=slots or None, settings=settings
    )
    return server, given.get("launch_command", "").split()


def in_effect(command: Sequence[str], model: str, fetch: Fetch) -> Iterator[Setting]:
    given = _arguments(_info(fetch))
    flags = flag_values(given.get("launch_command", "").split() or command)
    # A file of options, or a wrapper, hides what was asked.
    whole = bool(flags.keys() & {"--model", "--model-path"}) and "--config" not in flags
    for setting in settings_of(given):
        yield _compared_with_flags(setting, flags) if whole else setting


def serving(invocation: Invocation, fetch: Fetch) -> ServedModel | None:
    given = _arguments(_info(fetch))
    if any(given.get(name, plain) != plain for name, plain in _PLAIN_STEPS.items()):
        return None
    return served_with(
        given.get("model_path"),
        dtype=given.get("dtype"),
        kv=given.get("kv_cache_dtype", "auto"),
        quantisation=given.get("quantization", "None"),
        tensor=given.get("tp_size", "1"),
        speculates="speculative_algorithm" in given,
    )


def _info(fetch: Fetch) -> bytes:
    """The reply holds the API key too, so only the settings that are listed here are kept."""
    return fetch("/server_info") or fetch("/get_server_info") or b""


def _arguments(info: bytes) -> dict[str, str]:
    """The scalar server arguments, without those that are null."""
    given = decoded(info, dict[str, object]) or {}
    match given.get("cuda_graph_config"):
        case {"decode": {"backend": str(backend)}}:
            given[DECODE_GRAPHS] = backend
    return {name: str(v) for name, v in given.items() if isinstance(v, int | float | str)}


def _compared_with_flags(setting: Setting, flags: Mapping[str, str]) -> Setting:
    name, value = setting.name, setting.in_effect
    if name == "attention_backend" and "--attention-backend" in flags:
        asked = attention_backend(flags["--attention-backend"])
        differs = asked != value and OTHER not in (asked, value)
        return Setting(name, value, asked, differs, differs)
    switches = next((switches for known, *_, switches in _SWITCHES if known == name), ())
    if not (switches and setting.may_slow):
        return setting
    given = any(f"--{switch.replace('_', '-')}" in flags for switch in switches)
    if name == "cuda_graphs":
        given |= flags.get("--cuda-graph-backend-decode") == "disabled"
        if not given and "--cuda-graph-config" in flags:
            return setting
    return Setting(name, value, value if given else None, fell_back=not given, may_slow=True)
