"""The SGLang flags that experiments may change."""

import math

from stallscope.engines.knobs import Feature, Knobs, Settings, Switch, numeric_flag
from stallscope.run.experiment import Change

# The rest of a GPU's memory is for activations and graphs.
_MAX_MEM_FRACTION = 0.93


def _number(settings: Settings, name: str) -> float:
    text = settings.get(name, "")
    return float(text) if text.replace(".", "", 1).isdecimal() else 0.0


def _kv_tokens(tokens: int, settings: Settings) -> Change | None:
    """`--max-total-tokens` only caps the KV cache. `--mem-fraction-static` sets its size."""
    now, cap = _number(settings, "kv_tokens"), _number(settings, "max_total_tokens")
    # The cap is rounded down to pages, and may be written as `8k`.
    if "max_total_tokens" in settings and cap < now + max(_number(settings, "page_size"), 1):
        return Change(("--max-total-tokens", str(tokens)))
    static, share = (_number(settings, n) for n in ("mem_fraction_static", "kv_share_of_static"))
    if not (now and static and share):
        return None
    wanted = min(
        math.ceil(100 * static * (1 + share * (tokens / now - 1))) / 100, _MAX_MEM_FRACTION
    )
    if wanted <= static:
        return None
    return Change(("--mem-fraction-static", f"{wanted:g}"), ("--max-total-tokens",))


def _step_tokens(tokens: int, settings: Settings) -> Change:
    """Without mixed chunks, all of a prompt's chunks are prefilled before the next decode step."""
    page = int(_number(settings, "page_size")) or 1
    size = math.ceil(tokens / page) * page
    return Change(("--chunked-prefill-size", str(size), "--enable-mixed-chunk"))


# The last is that of releases before 1.0.
_NO_GRAPHS = ("--disable-decode-cuda-graph", "--cuda-graph-backend-decode", "--disable-cuda-graph")
_SPECULATION = tuple(
    f"--speculative-{name}"
    for name in ("algorithm", "draft-model-path", "num-steps", "num-draft-tokens", "eagle-topk")
)

KNOBS = Knobs(
    programs=("sglang", "sglang.launch_server"),
    start=("sglang", "serve", "--model-path", "MODEL"),
    long_names={
        "--model": "--model-path",
        "--tensor-parallel-size": "--tp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--data-parallel-size": "--dp-size",
        # Any flag may be abbreviated. These usually are.
        "--tp": "--tp-size",
        "--dp": "--dp-size",
        "--speculative-algo": "--speculative-algorithm",
        "--speculative-draft-model": "--speculative-draft-model-path",
    },
    bare_flags=("--trust-remote-code", "--sleep-on-idle", "--skip-server-warmup"),
    shown_by={
        "--max-running-requests": "slots",
        "--attention-backend": "attention_backend",
        "--chunked-prefill-size": "chunked_prefill_size",
        "--page-size": "page_size",
        "--disable-overlap-schedule": "async_scheduling",
        "--disable-radix-cache": "prefix_caching",
        **dict.fromkeys(_NO_GRAPHS, "cuda_graphs"),
        **dict.fromkeys(("--max-total-tokens", "--mem-fraction-static"), "kv_tokens"),
    },
    switches=(
        Switch(Feature.CUDA_GRAPHS, Change(drop=_NO_GRAPHS), "cuda_graphs", ("none",)),
        Switch(
            Feature.ASYNC_SCHEDULING,
            Change(drop=("--disable-overlap-schedule",)),
            "async_scheduling",
            ("off",),
        ),
        Switch(
            Feature.PREFIX_CACHING,
            Change(drop=("--disable-radix-cache",)),
            "prefix_caching",
            ("off",),
        ),
        Switch(Feature.SPECULATION, Change(drop=_SPECULATION)),
    ),
    slots=numeric_flag("--max-running-requests"),
    step_tokens=_step_tokens,
    kv_tokens=_kv_tokens,
    kv_sizes=("max_total_tokens",),
    step_limits={"chunked_prefill_size": "--chunked-prefill-size"},
)
