"""SGLang, from its source and docs. No real one has been run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import msgspec

from stallscope.engines.engine import Advice, Engine, Fetch
from stallscope.engines.knobs import Knobs, Switch, dial
from stallscope.engines.logs import words
from stallscope.engines.serving import flags_of
from stallscope.engines.sglang_metrics import METRICS
from stallscope.run.experiment import Change
from stallscope.run.manifest import Server
from stallscope.run.startup import Setting
from stallscope.run.tables import Role

_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_NUMBERS = ("chunked_prefill_size", "max_total_num_tokens", "tp_size", "pp_size", "dp_size")
# The setting, its values with and without the switch, and the switches that turn it off.
_SWITCHES = (
    ("cuda_graphs", "none", "on", ("disable_cuda_graph", "disable_decode_cuda_graph")),
    ("async_scheduling", "off", "on", ("disable_overlap_schedule",)),
    ("prefix_caching", "off", "on", ("disable_radix_cache",)),
)


class _Scheduler(msgspec.Struct):
    effective_max_running_requests_per_dp: Annotated[int, msgspec.Meta(ge=1, le=2**20)]


class _Schedulers(msgspec.Struct):
    internal_states: Annotated[list[_Scheduler], msgspec.Meta(min_length=1, max_length=2**10)]


def settings_of(arguments: Mapping[str, str]) -> Iterator[Setting]:
    """From the engine's own arguments, after it has changed them, as Python prints them."""
    if (backend := arguments.get("attention_backend", "None")) != "None":
        yield Setting("attention_backend", words.attention_backend(backend))
    for name, off, on, switches in _SWITCHES:
        values = {arguments.get(switch) for switch in switches}
        if values & {"True", "False"}:
            yield Setting(name, off if "True" in values else on, may_slow="True" in values)
    if re.fullmatch(r"[1-9]\d{0,5}", gib := arguments.get("cpu_offload_gb", "0")):
        yield Setting("weights_on_cpu", f"{gib} GiB", may_slow=True)


def _info(fetch: Fetch) -> bytes:
    """It holds the API key too, so nothing is kept of it but what is listed here."""
    return fetch("/server_info") or fetch("/get_server_info") or b""


def _arguments(fetch: Fetch) -> dict[str, str]:
    try:
        info = msgspec.json.decode(_info(fetch), type=dict[str, object])
    except _UNREADABLE:
        return {}
    return {name: str(value) for name, value in info.items() if isinstance(value, int | str)}


def _slots(fetch: Fetch) -> int | None:
    try:
        schedulers = msgspec.json.decode(_info(fetch), type=_Schedulers).internal_states
    except _UNREADABLE:
        return None
    return sum(scheduler.effective_max_running_requests_per_dp for scheduler in schedulers)


def _describe(server: Server, fetch: Fetch) -> Server:
    given = _arguments(fetch)
    settings = {n: given[n] for n in _NUMBERS if re.fullmatch(r"-?\d{1,12}", given.get(n, ""))}
    version = given.get("version", "")[:100] or None
    return msgspec.structs.replace(server, version=version, slots=_slots(fetch), settings=settings)


def _in_effect(command: Sequence[str], model: str, fetch: Fetch) -> Iterator[Setting]:
    flags = dict(flags_of(command))
    # A file of options, or a wrapper, hides what was asked.
    whole = bool(flags.keys() & {"--model", "--model-path"}) and "--config" not in flags
    for setting in settings_of(_arguments(fetch)):
        yield _against(setting, flags) if whole else setting


def _against(setting: Setting, flags: Mapping[str, str]) -> Setting:
    name, value = setting.name, setting.in_effect
    if name == "attention_backend" and "--attention-backend" in flags:
        asked = words.attention_backend(flags["--attention-backend"])
        differs = asked != value and words.OTHER not in (asked, value)
        return Setting(name, value, asked, differs, differs)
    switches = next((switches for known, *_, switches in _SWITCHES if known == name), ())
    if not (switches and setting.may_slow):
        return setting
    given = any(f"--{switch.replace('_', '-')}" in flags for switch in switches)
    return Setting(name, value, value if given else None, fell_back=not given, may_slow=True)


_KNOBS = Knobs(
    programs=("sglang", "sglang.launch_server"),
    shown_by={"--max-running-requests": "slots", "--attention-backend": "attention_backend"},
    switches=(
        Switch("launch-bound", Change(drop=("--disable-cuda-graph",)), "cuda_graphs", ("none",)),
        Switch(
            "prefix-cache-miss", Change(drop=("--disable-radix-cache",)), "prefix_caching", ("off",)
        ),
    ),
    slots=dial("--max-running-requests"),
    step_tokens=dial("--chunked-prefill-size"),
)

ENGINE = Engine(
    name="sglang",
    owner="sglang",
    port=30000,
    advice=Advice(
        enable_metrics="start SGLang with --enable-metrics",
        more_slots="raise --max-running-requests",
        smaller_prefill_steps="lower --chunked-prefill-size, and add --enable-mixed-chunk",
        more_kv="raise --mem-fraction-static or --schedule-conservativeness, use --kv-cache-dtype "
        "fp8_e4m3, or add a replica",
        enable_prefix_cache="drop --disable-radix-cache",
        larger_prefix_cache="raise --mem-fraction-static, or use --enable-hierarchical-cache",
        less_speculation="lower --speculative-num-steps and --speculative-num-draft-tokens, or "
        "drop --speculative-algorithm",
        bind_memory="set --numa-node",
        faster_load="On a network file system, try --weight-loader-disable-mmap.",
    ),
    metrics=METRICS,
    rank_header="X-Data-Parallel-Rank",
    # The kernel keeps 15 characters of a name.
    roles={"sglang::schedul": Role.ENGINE},
    counting_fields={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    full_length_fields={"ignore_eos": True},
    cache_salt_field="cache_salt",
    knobs=_KNOBS,
    describe=_describe,
    in_effect=_in_effect,
)
