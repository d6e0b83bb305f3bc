"""The code that runs inside the engine. It must never stop or block the server."""

import os


def register() -> None:
    """vLLM's plugin entry point. Without the variable it imports nothing."""
    if _is_wanted():
        from stallscope.probe.vllm.loading import with_general_plugins

        with_general_plugins("stallscope probe", "stallscope.probe.vllm.plugin")


def register_in_sglang() -> None:
    """SGLang's entry point. SGLang logs an error in it, and goes on."""
    if _is_wanted():
        from stallscope.probe.sglang.plugin import install

        install()


def _is_wanted() -> bool:
    return os.environ.get("STALLSCOPE_PROBE", "0") not in ("", "0")
