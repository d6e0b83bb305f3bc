"""The annotations with which engines mark their steps in a profiler's trace."""

import re
from dataclasses import dataclass

_COUNT = r"(\d{1,9})"
# Requests and then tokens, in prefill and in decode. The detailed form adds the keys' length.
_VLLM = re.compile(
    rf"execute_(?:\d+_)?context_{_COUNT}\((?:sq)?{_COUNT}[^)]*\)"
    rf"_generation_{_COUNT}\((?:sq)?{_COUNT}(?:sk{_COUNT})?[^)]*\)"
)
_OLDER_VLLM = re.compile(rf"execute_new_{_COUNT}_cached_{_COUNT}")
# TensorRT-LLM writes these too.
_SGLANG = re.compile(rf"step\[(\w+) bs={_COUNT}(?:.*? (?:toks|c_sq)={_COUNT})?")
_SGLANG_DECODE = ("DECODE", "TARGET_VERIFY", "VERIFY", "DRAFT", "IDLE")


@dataclass(frozen=True)
class Batch:
    """A prefill of unknown length counts as one token.

    `context_tokens` sums the decoding sequences.
    """

    prefill_tokens: int
    decode_tokens: int
    context_tokens: int = 0


def read_batch(annotation: str) -> Batch | None:
    if found := _VLLM.match(annotation):
        return Batch(int(found[2]), int(found[4]), int(found[5] or 0))
    if found := _OLDER_VLLM.match(annotation):
        return Batch(min(int(found[1]), 1), int(found[2]))
    if found := _SGLANG.match(annotation):
        if found[1].startswith(_SGLANG_DECODE):
            return Batch(0, int(found[2]))
        return Batch(int(found[3] or 1), 0)
    return None
