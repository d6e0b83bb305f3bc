"""One spelling for what profilers spell in several ways."""

import re

_CALL_SUFFIX = re.compile(r"(?:_v\d+|_pt[sd][sz])+$")
_RANK = re.compile(r"(?<![a-z])rank[-_ ]?(\d{1,7})(?!\d)", re.IGNORECASE)
_TENSOR_RANK = re.compile(r"(?<![A-Za-z])TP-?(\d{1,7})(?!\d)")


def call_name(name: str) -> str:
    return _CALL_SUFFIX.sub("", name)


def rank_in(name: str) -> int | None:
    """vLLM writes `dp0_pp0_tp1_dcp0_ep1_rank1`, and SGLang `TP-1`."""
    found = _RANK.search(name) or _TENSOR_RANK.search(name)
    return int(found[1]) if found else None
