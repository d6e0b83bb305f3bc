"""A run's settings by name, from wherever they were seen."""

from collections.abc import Mapping

from stallscope.engines.catalogue import engine_named
from stallscope.run.probe_tables import EngineSetting, Memory, Setting
from stallscope.run.reader import Run

_NO_PREFIX_CACHE = {
    ("prefix_caching", "off"),
    ("enable_prefix_caching", "False"),
    ("no_cache_prompt", "on"),
}


def reported_settings(run: Run) -> dict[str, str]:
    """What the engine says of itself: in its routes, in its log and to the probe."""
    manifest, server = run.manifest, run.manifest.server
    from_flags = set(engine_named(server.engine).flags.values())
    settings = {name: value for name, value in server.settings.items() if name not in from_flags}
    settings |= {"slots": str(server.slots)} if server.slots else {}
    logged = manifest.log.settings if manifest.log else ()
    settings |= {setting.name: setting.in_effect for setting in (*logged, *server.in_effect)}
    return settings | {row.name: str(row.value) for row in run.rows(EngineSetting)}


def every_setting(run: Run) -> dict[str, str]:
    """With those of the command line, and with the bytes that a token takes in the KV cache."""
    settings = run.manifest.server.settings | reported_settings(run)
    size = run.column(Memory, "kv_bytes").max(initial=0)
    if size > 0 and (tokens := settings.get(Setting.KV_TOKENS, "")).isdecimal() and int(tokens):
        settings["kv_token_bytes"] = str(round(size / int(tokens)))
    return settings


def settings_with_implied(run: Run) -> dict[str, str]:
    """Also those that only follow from others, which a comparison would count twice."""
    server = run.manifest.server
    return {**every_setting(run), **engine_named(server.engine).implied(server)}


def number_in(settings: Mapping[str, str], name: str) -> int:
    text = settings.get(name, "")
    return int(text) if text.isdecimal() else 0


def tokens_in_blocks(settings: Mapping[str, str]) -> int:
    """Of vLLM's KV cache, for all its engines and groups of layers. 0 if that is not stated."""
    return number_in(settings, "num_gpu_blocks") * number_in(settings, "block_size")


def caches_prefixes(settings: Mapping[str, str]) -> bool:
    return not _NO_PREFIX_CACHE & settings.items()
