"""The `llama-server` flags that experiments may change."""

from stallscope.engines.knobs import (
    UNIFIED,
    UNIFIED_TOKENS,
    Feature,
    Knobs,
    Settings,
    Switch,
    numeric_flag,
)
from stallscope.run.experiment import Change


def _slots(count: int, settings: Settings) -> Change:
    """The slots share --ctx-size, so it grows with them to keep each slot's part."""
    if UNIFIED in settings:
        tokens = int(settings[UNIFIED_TOKENS])
        tokens = max(tokens, tokens * count // int(settings.get("slots", count)))
        return Change(("--parallel", str(count), "--ctx-size", str(tokens), "--kv-unified"))
    each = settings.get("context_per_slot", "")
    context = ("--ctx-size", str(count * int(each))) if each.isdecimal() else ()
    return Change(("--parallel", str(count), *context))


KNOBS = Knobs(
    programs=("llama-server",),
    start=("llama-server", "--model", "MODEL"),
    long_names={
        "-m": "--model",
        "-np": "--parallel",
        "-t": "--threads",
        "-tb": "--threads-batch",
        "-c": "--ctx-size",
        "-b": "--batch-size",
        "-ub": "--ubatch-size",
        "-fa": "--flash-attn",
        "-ctk": "--cache-type-k",
        "-ctv": "--cache-type-v",
        "-cram": "--cache-ram",
        "-ngl": "--gpu-layers",
        "--n-gpu-layers": "--gpu-layers",
        "-md": "--spec-draft-model",
        "--model-draft": "--spec-draft-model",
        "-nocb": "--no-cont-batching",
    },
    shown_by={"--parallel": "slots", "--threads": "threads"},
    usual_start_s=10.0,
    switches=(
        Switch(Feature.PREFIX_CACHING, Change(drop=("--no-cache-prompt",)), "no_cache_prompt"),
        Switch(Feature.PREFIX_CACHING, Change(drop=("--cache-ram",)), "cache_ram"),
        Switch(Feature.SPECULATION, Change(drop=("--spec-type", "--spec-draft-model"))),
        Switch(Feature.LOCKED_WEIGHTS, Change(("--mlock",))),
    ),
    slots=_slots,
    threads=numeric_flag("--threads", "--threads-batch"),
    step_tokens=numeric_flag("--batch-size"),
    step_limits={"batch_size": "--batch-size", "ubatch_size": "--ubatch-size"},
)
