"""Resolves a path or a hub name, and reads the model's shape from there."""

import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stallscope.errors import InputError
from stallscope.models.gguf import shape as gguf
from stallscope.models.hf import headers
from stallscope.models.hf import shape as hf
from stallscope.models.hf.config import CONFIG_FILE
from stallscope.models.hub import HubError, Repository, cached_snapshot
from stallscope.models.store import Folder, Store, shards_of
from stallscope.run.inputs import plain_suffix
from stallscope.run.model import ModelShape

_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]{0,95})/\w[\w.-]{0,95})(?::(?P<tag>[\w.-]+))?")

_FILE_SUFFIXES = (".json", gguf.SUFFIX, headers.SUFFIX)
_MAX_LISTED = 12


def read_model(name: str, *, hub: bool) -> ModelShape:
    """Without `hub`, a hub name is looked for in the local cache only."""
    if not name or "\0" in name:
        raise InputError("the model's name is empty or has a null character")
    try:
        shape = _read(name, hub)
        # A manifest with a size out of range could not be opened again.
        return msgspec.convert(msgspec.to_builtins(shape), ModelShape)
    except OSError as error:
        file = Path(error.filename or name).name
        raise InputError(f"{name}: cannot read {file}: {error.strerror}") from error
    except msgspec.ValidationError as error:
        raise InputError(f"{name}: its sizes are not those of a real model: {error}") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _read(name: str, hub: bool) -> ModelShape:
    path = Path(name)
    if path.is_dir():
        return _read_store(Folder(path))
    if path.exists() or path.is_symlink():
        return _read_file(Folder(path.parent), path.name)
    match = _HUB_NAME.fullmatch(name)
    if not match or match["name"].endswith(_FILE_SUFFIXES) or Path(match["owner"]).exists():
        raise InputError(
            "there is no such file or folder. A hub name is OWNER/NAME, where OWNER is no folder"
        )
    return _read_named(match["name"], match["tag"], hub)


def _read_named(name: str, tag: str | None, hub: bool) -> ModelShape:
    snapshot = cached_snapshot(name, os.environ)
    if not hub:
        if snapshot is None:
            raise InputError("there is no such path, and no such model in the hub's local cache")
        return _read_store(Folder(snapshot), tag)
    try:
        return _read_store(Repository(name), tag)
    except HubError:
        if snapshot is None:
            raise
    shape = _read_store(Folder(snapshot), tag)
    caveat = "The hub could not be read, so this is the copy in its local cache."
    return replace(shape, caveats=(*shape.caveats, caveat))


def _read_file(folder: Folder, name: str) -> ModelShape:
    if plain_suffix(Path(name)) == ".json":
        return hf.read_shape(folder, name, [])
    if not name.endswith(headers.SUFFIX):
        # Ollama's and other caches' GGUF files have no suffix.
        return gguf.read_shape(folder, name)
    if CONFIG_FILE not in folder.names():
        raise InputError(f"a safetensors file needs its {CONFIG_FILE} beside it")
    indexed = headers.indexed_files(folder)
    return hf.read_shape(folder, CONFIG_FILE, indexed if name in indexed else shards_of(name))


def _read_store(store: Store, tag: str | None = None) -> ModelShape:
    has_config = CONFIG_FILE in store.names()
    files = headers.checkpoint_files(store) if has_config and not tag else []
    if not files and (models := gguf.gguf_models(store)):
        return gguf.read_shape(store, _choose(models, tag))
    if tag:
        raise InputError(f"there is no GGUF file for the tag {tag}")
    if not has_config:
        raise InputError(f"there is no {CONFIG_FILE} and no GGUF file in it")
    return hf.read_shape(store, CONFIG_FILE, files)


def _choose(models: list[str], tag: str | None) -> str:
    ending = re.compile(rf"(^|[-./]){re.escape(tag or '')}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
    chosen = [name for name in models if not tag or ending.search(name)]
    if len(chosen) != 1:
        raise InputError(
            "name one of its GGUF files, on the hub by its ending as in OWNER/NAME:Q4_K_M: "
            + ", ".join((chosen or models)[:_MAX_LISTED])
        )
    return chosen[0]
