"""What each step's batch was made of."""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Floats, Ints
from stallscope.timeline.steps.members import NOBODY, Members


@dataclass(frozen=True)
class Batches:
    """Streams count a request once, whatever its choices. The four token counts are of prefill."""

    our_streams: Floats
    streams: Floats
    decoding_sequences: Floats
    our_tokens: Floats
    others_tokens: Floats
    recomputed_tokens: Floats
    heavy_tokens: Floats
    # The sequence with the most prompt tokens, and a heavy one; or NOBODY.
    prefilling: Ints
    heavy: Ints

    @property
    def prompt_tokens(self) -> Floats:
        return self.our_tokens + self.others_tokens + self.recomputed_tokens + self.heavy_tokens

    @property
    def with_heavy(self) -> Flags:
        return np.asarray(self.heavy != NOBODY)

    @property
    def decoding(self) -> Flags:
        """The steps that do nothing else."""
        return np.asarray((self.prompt_tokens == 0) & (self.streams > 0))


def describe_batches(members: Members) -> Batches:
    spans = members.spans
    ours, heavy = members.owner[spans.sequence] != NOBODY, members.heavy[spans.sequence]
    choices, decoding = members.choices[spans.sequence], ~spans.prefill
    fresh = spans.prefill & ~members.recomputing
    # Another client's prompt is prefilled once for each choice, which counts as heavy sampling.
    multi_choice = ~ours & heavy & (choices > 1)
    return Batches(
        our_streams=members.per_step(decoding * ours / choices),
        streams=members.per_step(decoding / choices),
        decoding_sequences=members.per_step(decoding),
        our_tokens=members.per_step(spans.tokens * (fresh & ours)),
        others_tokens=members.per_step(spans.tokens * (fresh & ~ours & ~multi_choice)),
        recomputed_tokens=members.per_step(spans.tokens * members.recomputing),
        heavy_tokens=members.per_step(spans.tokens * (fresh & multi_choice)),
        prefilling=members.largest_in_step(spans.prefill),
        heavy=members.largest_in_step(heavy),
    )
