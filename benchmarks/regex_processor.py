"""A logits processor for vLLM 0.36 that runs 40 regexes for each sequence, in every step."""

import re

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

_BANNED = [re.compile(rf"\b(secret|token)[- ]?{number}\b") for number in range(40)]
_TEXT = "so far the answer has said nothing that it should not have said " * 4


class BannedPhrases(LogitsProcessor):
    def apply(self, logits, ctx):
        for row in range(len(logits)):
            if any(pattern.search(_TEXT) for pattern in _BANNED):
                logits[row, 0] = float("-inf")
        return logits
