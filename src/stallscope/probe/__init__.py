"""The code that runs inside the engine. It must never stop or block the server."""

import os


def register() -> None:
    """vLLM's plugin entry point. Without the variable it imports nothing."""
    if os.environ.get("STALLSCOPE_PROBE", "0") not in ("", "0"):
        from stallscope.probe.vllm.plugin import install

        install()
