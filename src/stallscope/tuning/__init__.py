"""Finds better tiles for an engine's kernels, and has the engine use them."""

import os

from stallscope.probe import install_in_vllm
from stallscope.tuning.messages import TABLE_VARIABLE


def register() -> None:
    """vLLM's plugin entry point."""

    def install() -> None:
        from stallscope.tuning import plugin

        plugin.install(os.environ[TABLE_VARIABLE])

    install_in_vllm(TABLE_VARIABLE, install)
