"""The shape of the model that a server on this host runs. The hub is never asked."""

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from stallscope.engines.discovery import Discovery
from stallscope.engines.serving import Invocation, ServedModel
from stallscope.errors import InputError
from stallscope.floors.cost import cast, in_8_bits
from stallscope.models.hub import cached_snapshot
from stallscope.models.reading import read_model
from stallscope.observe.files import as_seen_by
from stallscope.run.manifest import Manifest
from stallscope.run.model import ModelShape

# The files may be on a mount that hangs.
_TIMEOUT_S = 2.0


def with_served_model(manifest: Manifest, found: Discovery, pid: int) -> Manifest:
    """The manifest as it is, if the model or what the server does to it cannot be told."""
    results = [manifest]

    def read() -> None:
        with suppress(InputError, OSError, ValueError, RuntimeError, psutil.Error):
            results.append(_described(manifest, found, pid))

    reader = threading.Thread(target=read, name="model", daemon=True)
    reader.start()
    reader.join(_TIMEOUT_S)
    return results[-1]


def as_served(shape: ModelShape, serving: ServedModel) -> ModelShape | None:
    if not shape.recognised:
        return None
    if serving.float_bytes:
        shape = cast(shape, serving.float_bytes)
    packed = shape.dense.packed_bytes or (shape.experts and shape.experts.weights.packed_bytes)
    if serving.quantised and not packed:
        if not serving.to_fp8:
            return None
        shape = in_8_bits(shape)
    return replace(shape, kv_element_bytes=serving.kv_element_bytes or shape.kv_element_bytes)


def _described(manifest: Manifest, found: Discovery, pid: int) -> Manifest:
    process = psutil.Process(pid)
    invocation = Invocation(process.cmdline(), process.environ())
    serving = found.engine.serving(invocation, found.fetch)
    path = serving and _locate(serving.model, invocation, pid)
    if not (serving and path):
        return manifest
    return replace(
        manifest,
        model=as_served(read_model(str(path), hub=False), serving),
        server=replace(
            manifest.server, tensor_parallel=serving.tensor_parallel, speculates=serving.speculates
        ),
    )


def _locate(name: str, invocation: Invocation, pid: int) -> Path | None:
    if (path := as_seen_by(pid, Path(name))).exists():
        return path
    return cached_snapshot(name, invocation.environment, partial(as_seen_by, pid))
