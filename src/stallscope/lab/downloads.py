"""Fetches llama.cpp and a small model into the user's cache, once."""

import asyncio
import importlib.util
import os
import shutil
from pathlib import Path

from stallscope.errors import InputError
from stallscope.extras import install_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Pinned, since a mirror may refuse to list the files of a branch.
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_MODEL_FILES = ["config.json", "*token*.json", "generation_config.json", "model.safetensors"]
_LLAMA_BUILD = "9222"


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stallscope")


def fetch_llama_server() -> Path:
    prefix = cache_directory() / f"llama.cpp-{_LLAMA_BUILD}"
    complete = prefix / ".complete"
    if not complete.exists():
        _require("rattler")
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            asyncio.run(_install(prefix))
        except Exception as error:  # rattler's errors share no base class.
            raise InputError(f"cannot install llama.cpp from conda-forge: {error}") from error
        complete.touch()
    return prefix / "bin" / "llama-server"


def fetch_model_files() -> Path:
    _require("huggingface_hub")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(MODEL, revision=_REVISION, allow_patterns=_MODEL_FILES))
    except Exception as error:  # Which errors escape depends on the hub client's HTTP library.
        raise InputError(f"cannot download {MODEL}: {error}") from error


def fetch_gguf() -> Path:
    model = cache_directory() / "smollm2-135m-instruct-q8_0.gguf"
    if not model.exists():
        _require("gguf")
        from stallscope.lab.convert import write_gguf

        source = fetch_model_files()
        draft = model.with_suffix(f".{os.getpid()}.part")
        try:
            model.parent.mkdir(parents=True, exist_ok=True)
            write_gguf(source, draft)
            draft.replace(model)
        except OSError as error:
            raise InputError(f"cannot write {model}: {error.strerror}") from error
        finally:
            draft.unlink(missing_ok=True)
    return model


async def _install(prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    packages = await solve(
        ["conda-forge"],
        [f"llama.cpp =={_LLAMA_BUILD} cpu*"],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(packages, prefix, cache_dir=cache_directory() / "packages", show_progress=True)


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"this needs the `lab` extra ({module} is missing); run: {install_command('lab')}"
        )
