"""Reads, checks and writes a tuning table."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stallscope.errors import InputError
from stallscope.run.documents import replace_file
from stallscope.run.manifest import FORMAT_VERSION
from stallscope.run.tuning import TABLE_FILE, Config, Device, Range, Table
from stallscope.tuning import dense
from stallscope.tuning.configs import spelled
from stallscope.tuning.families import family_named
from stallscope.tuning.families.family import Family
from stallscope.tuning.messages import TABLE_VARIABLE

_MAX_BYTES = 2**20
_LARGEST_VALUE = 1024
# Together these two devices have every knob.
_DEVICES = (Device("sm90", 227 * 2**10, 0), Device("gfx942", 0, 0))


class _Versioned(msgspec.Struct):
    format_version: int = FORMAT_VERSION


def read_table(path: Path, read: Callable[[Path, int], bytes] | None = None) -> Table:
    """`path` is a table's file, or the run that holds it.

    Commands pass `read_input`. vLLM's environment lacks its decoder, so the plugin relies on
    `json`, which also takes UTF-16.
    """
    file = path / TABLE_FILE if path.is_dir() else path
    try:
        if file.stat().st_size > _MAX_BYTES or not file.is_file():
            raise InputError(f"it is not a plain file of at most {_MAX_BYTES // 2**20} MiB")
        text = read(file, _MAX_BYTES) if read else json.dumps(json.loads(file.read_bytes()))
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) > FORMAT_VERSION:
            raise InputError(f"it has format version {version}; upgrade stallscope")
        return _checked(msgspec.json.decode(text, type=Table))
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(f"{file} cannot be used as a tuning table: {error}") from error


def write_table(table: Table, folder: Path) -> None:
    """Also writes the engine's own config files, if any. Each file is replaced atomically."""
    documents = {TABLE_FILE: table, **family_named(table.target.kernel).files(table)}
    for name, document in documents.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, document, pretty=True)


def variables_for(table: Table, folder: Path) -> dict[str, str]:
    """What a server needs in its environment to use the table in that folder."""
    folder, family = folder.absolute(), family_named(table.target.kernel)
    return {TABLE_VARIABLE: str(folder / TABLE_FILE), **family.variables(folder)}


def _checked(table: Table) -> Table:
    family = family_named(table.target.kernel)
    if table.target.shape.weights not in family.weights:
        raise InputError(f"{family.name} takes no {table.target.shape.weights!r:.40} weights")
    for one in table.table:
        if one.min_tokens > (one.max_tokens or one.min_tokens):
            raise InputError(f"the range of {one} is empty")
        _check_dense(one, family)
        experts = dense.for_experts(one.config)
        if most := family.most_tokens(experts):
            _check_layer_kernel(
                replace(one, config=experts),
                most,
                family.layer_kernels(table.target.shape, _DEVICES[0]),
            )
        else:
            _check_knobs(experts, family)
    for one, other in itertools.pairwise(table.table):
        if one.max_tokens is None or one.max_tokens >= other.min_tokens:
            raise InputError(f"the ranges of {one} and {other} overlap, or are out of order")
    return table


def _check_layer_kernel(span: Range, most_tokens: int, layer_kernels: list[Config]) -> None:
    if span.config not in layer_kernels:
        known = "; ".join(map(spelled, layer_kernels)) or "none"
        raise InputError(
            f"{spelled(span.config)!r:.80} is no variant for this shape; it has {known}"
        )
    if not span.max_tokens or span.max_tokens > most_tokens:
        raise InputError(f"the kernel for {span} takes at most {most_tokens}")


def _check_dense(span: Range, family: Family) -> None:
    for matrix, warps in dense.matrices_in(span.config).items():
        if not (family.tunes_dense(_DEVICES[0]) and matrix.fits):
            raise InputError(f"{family.name} has no kernel for {matrix.knob}")
        if type(warps) is not int or warps not in dense.WARPS:
            raise InputError(f"{matrix.knob} must be one of {dense.WARPS}")
        if not span.max_tokens or span.max_tokens > dense.MOST_TOKENS:
            raise InputError(f"{matrix.knob} takes at most {dense.MOST_TOKENS} tokens")


def _check_knobs(config: Config, family: Family) -> None:
    known = {knob for device in _DEVICES for knob in family.knobs(device)}
    for name, value in config.items():
        part, _, knob = name.rpartition(".")
        if name not in family.extras(1) and (knob not in known or part not in ("", *family.parts)):
            raise InputError(f"{family.name} has no {name!r:.40}, only {', '.join(sorted(known))}")
        if type(value) is not int or not 0 <= value <= _LARGEST_VALUE:
            raise InputError(f"{name} must be a whole number up to {_LARGEST_VALUE}")
