"""Normalises the names that profilers spell in several ways."""

import re
from pathlib import Path

_MAX_DEVICE_NAME = 100
_CALL_SUFFIX = re.compile(r"(?:_v\d+|_pt[sd][sz]){1,4}$")
_OLD_ROCM_COPY = re.compile(r"Copy(Host|Device)To(Host|Device)")
_RANK = re.compile(r"(?<![a-z])rank[-_ ]?(\d{1,7})(?!\d)", re.IGNORECASE)
_TENSOR_RANK = re.compile(r"(?<![A-Za-z])TP-(\d{1,7})(?!\d)")


def call_name(name: str) -> str:
    return _CALL_SUFFIX.sub("", name)


def copy_name(name: str) -> str:
    if found := _OLD_ROCM_COPY.match(name):
        source, target = found.groups()
        return f"Memcpy {source[0]}to{target[0]} ({source} -> {target})"
    return name if name.startswith("Mem") else f"Memcpy {name}"


def memset_name(name: str) -> str:
    """ROCm wrote `FillBuffer`."""
    return name if name.startswith("Memset") else "Memset (Device)"


def device_name(name: str) -> str:
    return "".join(filter(str.isprintable, name[:_MAX_DEVICE_NAME]))


def rank_of_file(path: Path) -> int | None:
    """vLLM writes `dp0_pp0_tp1_rank1`, SGLang `TP-1`, and some jobs a folder for each rank."""
    found = _RANK.search(path.name) or _TENSOR_RANK.search(path.name)
    found = found or _RANK.fullmatch(path.parent.name)
    return int(found[1]) if found else None
