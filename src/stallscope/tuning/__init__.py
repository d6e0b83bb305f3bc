"""Finds better tiles for an engine's kernels, and has the engine use them."""

import os

TABLE_VARIABLE = "STALLSCOPE_TABLE"


def register() -> None:
    """vLLM's plugin entry point. Without the variable it imports nothing."""
    if path := os.environ.get(TABLE_VARIABLE):
        from stallscope.probe.vllm.loading import with_general_plugins

        with_general_plugins("stallscope table", "stallscope.tuning.plugin", path)
