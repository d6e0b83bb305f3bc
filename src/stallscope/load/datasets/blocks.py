"""The hash ids of a trace's prompts, and the number of tokens that one stands for."""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from stallscope.errors import InputError
from stallscope.load.datasets.entries import Entry

MOONCAKE_TOKENS, BAILIAN_TOKENS = 512, 16

_SIZES = (MOONCAKE_TOKENS, 256, 128, 64, 32, BAILIAN_TOKENS, 8, 4, 1024, 2048)
_MIN_FITTING_SHARE = 0.75
# A list in a table's cell, as NumPy, Python, PostgreSQL or a join writes it.
_LISTED = re.compile(r"\[([^][]*)\]|\{([^{}]*)\}|\(([^()]*)\)|([^][{}()]*)")
_ID = re.compile(r"""[^\s,;|'"]+""")
_PLAIN_ID = re.compile(r"[-\w]+")


def read_blocks(name: str, value: object) -> Sequence[int | str]:
    ids = _listed(name, value) if isinstance(value, str) else value
    if not isinstance(ids, list):
        raise InputError(f"{name} must be a list")
    checked: list[Any] = ids if set(map(type, ids)) == {int} else [_block_id(name, i) for i in ids]
    # A trace has tens of millions of ids, which as objects take five times the memory.
    with suppress(TypeError, OverflowError):
        return array("q", checked)
    return tuple(checked)


def _listed(name: str, text: str) -> object:
    with suppress(msgspec.DecodeError, RecursionError):
        if isinstance(ids := msgspec.json.decode(text), list):
            return ids
    found = _LISTED.fullmatch(text.strip())
    words = _ID.findall("".join(found.groups(""))) if found else []
    if not found or not all(map(_PLAIN_ID.fullmatch, words)):
        raise InputError(f"{name} must be a whole list of ids, like [1, 2, 3], not {text!r:.40}")
    return words


def _block_id(name: str, value: object) -> int | str:
    if isinstance(value, str) and value.isdecimal() and len(value) < 40:
        return int(value)
    # Above 2**53, a float has lost the digits that tell two hashes apart.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise InputError(f"{name} must be whole numbers, not {value!r:.40}")
    return value


def infer_block_tokens(hashed: Sequence[Entry], usual: int) -> tuple[int, bool]:
    """The size at which most rows have an id for each block, and whether there is such a size.

    Ids may cover the answer too, and a last, partial block. `usual` is the format's own size.
    """
    rows = ((e.input_tokens, e.output_tokens, len(e.blocks)) for e in hashed)
    prompts, answers, ids = np.fromiter(rows, np.dtype((np.int64, 3)), len(hashed)).T

    def fitting_share(size: int) -> float:
        covered = (prompts + more + up for more in (0, answers) for up in (0, size - 1))
        return max(float(np.mean(tokens // size == ids)) for tokens in covered)

    if fitting_share(size := max((usual, *_SIZES), key=fitting_share)) >= _MIN_FITTING_SHARE:
        return size, True
    # The ids may be of a prefix only, but each stands for some of the prompt.
    return min(usual, int(np.ceil(prompts / ids).min())), False
