"""The code that runs inside the engine. It must never stop or block the server."""

import os
import sys
from collections.abc import Callable

_VARIABLE = "STALLSCOPE_PROBE"


def register() -> None:
    """vLLM's plugin entry point."""

    def install() -> None:
        from stallscope.probe.vllm import plugin

        plugin.install()

    install_in_vllm(_VARIABLE, install)


def register_in_sglang() -> None:
    """SGLang's entry point. SGLang logs an error in it, and goes on."""
    if _is_set(_VARIABLE):
        from stallscope.probe.sglang.plugin import install

        install()


def install_in_vllm(variable: str, install: Callable[[], None]) -> None:
    """Without the variable it imports nothing, but a Ray worker may still be sent it."""
    if _is_set(variable) or "ray" in sys.modules:
        from stallscope.probe.vllm.loading import with_general_plugins

        with_general_plugins(variable, install, wanted=lambda: _is_set(variable))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")
