"""Runs a plugin when vLLM runs its general plugins, without being listed as one.

A listed one makes `VLLM_USE_RUST_FRONTEND=auto` choose the Python front end, just by being
installed. So ours are platform plugins that claim no platform. Every process calls those, but in
the middle of vLLM's own imports, when nothing of it can be imported yet.
"""

import logging
import sys
from collections.abc import Callable

_GENERAL = "vllm.general_plugins"

_log = logging.getLogger("vllm.stallscope")


def with_general_plugins(name: str, plugin: Callable[[], None], wanted: Callable[[], bool]) -> None:
    """vLLM would not catch the plugin's errors."""

    def switch_off(reason: object) -> None:
        if wanted():
            _log.warning("%s: switched off, %s. The server goes on.", name, reason)

    def install() -> None:
        try:
            if wanted():
                plugin()
        except Exception as error:
            switch_off(f"after {error!r}")

    plugins = sys.modules.get("vllm.plugins")
    load = getattr(plugins, "load_plugins_by_group", None)
    if not load or getattr(plugins, "plugins_loaded", False):
        switch_off("since this vLLM loads its plugins in an unknown way")
        return

    def load_with_ours(group: str, *args: object, **kwargs: object) -> object:
        found: dict[str, Callable[[], object]] = load(group, *args, **kwargs)
        return {**found, name: install} if group == _GENERAL else found

    vars(plugins)["load_plugins_by_group"] = load_with_ours
