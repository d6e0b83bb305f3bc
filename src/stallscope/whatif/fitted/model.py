"""What a step takes, as a function of its sequences, their context and its prompts.

A step reads the weights once, and multiplies them for each token. A GPU does both at once, and a
CPU one after the other. Kernels have good and bad sizes, so each curve also has a free factor at
each of some sizes.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from stallscope.floors.cost import Step, step_cost
from stallscope.run.model import ModelShape
from stallscope.signals.series import Floats
from stallscope.whatif.fitted.windows import Steps
from stallscope.whatif.jobs import StepTimes

SIZES = np.array([2**power for power in range(16)], np.float64)
# Kernels for a few rows differ from one number of them to the next.
BATCHES = np.sort([3, 6, 12, *SIZES[:11]])


class Term(IntEnum):
    """Places among the parameters, which are logarithms. The curves' factors follow them."""

    READING = 0
    # The same in a step with a prefill.
    MIXED_READING = 1
    TOKEN = 2
    DECODED_TOKEN = 3
    SEQUENCE = 4
    CONTEXT = 5
    PAIR = 6
    PROMPT = 7
    BESIDE_PREFILL = 8
    # More for each token of a pass that is too small for the kernels of a prefill.
    SMALL_TOKEN = 9
    # The least that a step with a prefill takes the host, without CUDA graphs and with them.
    LAUNCH = 10
    GRAPH_LAUNCH = 11
    LAUNCH_SEQUENCE = 12
    # To launch the first decode step after prefills.
    DECODE_LAUNCH = 13
    # The way to the engine and back, and what each token of the prompt adds to it.
    TRANSIT = 14
    TRANSIT_TOKEN = 15
    STREAMING = 16
    # By which each other request of a burst delays the first. That is half the API server's work.
    REQUEST = 17
    # By which each stream delays a new request, when streaming keeps the API server busy.
    INTAKE = 18
    # And before that, since its way in and its first token each wait for some step's tokens.
    QUIET_INTAKE = 19


DECODE_FACTORS = slice(len(Term), len(Term) + len(BATCHES))
MIXED_FACTORS = slice(DECODE_FACTORS.stop, DECODE_FACTORS.stop + len(SIZES))


@dataclass(frozen=True)
class StepModel:
    """`read` has the weights that a step of each of `SIZES` reads, as multiples of one token's."""

    logs: Floats
    read: Floats
    on_accelerator: bool
    # The most tokens of a step that has CUDA graphs.
    graph_tokens: int = 0
    overlaps: bool = False
    # Whether small passes cost more for each token.
    small_passes: bool = False

    def seconds(self, term: Term) -> float:
        return float(np.exp(self.logs[term]))

    def decode_s(self, batch: Floats) -> Floats:
        return self._curve(batch, Term.READING, Term.DECODED_TOKEN, DECODE_FACTORS)

    def mixed_s(self, tokens: Floats) -> Floats:
        return self._curve(tokens, Term.MIXED_READING, Term.TOKEN, MIXED_FACTORS)

    def step_s(self, steps: Steps) -> Floats:
        prefills, tokens = steps.tokens > 0, steps.tokens + steps.batch
        weights_s = np.where(prefills, self.mixed_s(tokens), self.decode_s(steps.batch))
        small, beside = steps.small * self.small_passes, steps.batch * prefills
        amounts = steps.batch, steps.context, steps.pairs, steps.prompts, beside, small
        device_s = weights_s + np.exp(self.logs[Term.SEQUENCE : Term.LAUNCH]) @ amounts
        graphed = tokens <= self.graph_tokens
        host_s = np.where(graphed, self.seconds(Term.GRAPH_LAUNCH), self.seconds(Term.LAUNCH))
        host_s = (host_s + self.seconds(Term.LAUNCH_SEQUENCE) * steps.batch) * prefills
        if not self.overlaps:
            return np.asarray(np.maximum(device_s, host_s))
        # The host begins to launch a step while the device is still at the one before.
        last = np.diff(steps.window, append=-1) != 0
        spare_s = (device_s - host_s).clip(min=0) * (steps.count >= 0.5)
        host_s[1:] -= (spare_s * ~last)[:-1]
        host_s += self.seconds(Term.DECODE_LAUNCH) * (last & prefills)
        return np.asarray(np.maximum(device_s, host_s))

    def times(self, most_sequences: int, most_tokens: int) -> StepTimes:
        return StepTimes(
            self.decode_s(np.arange(most_sequences + 1.0)).tolist(),
            self.mixed_s(np.arange(most_tokens + most_sequences + 1.0)).tolist(),
            sequence_s=self.seconds(Term.SEQUENCE),
            context_s=self.seconds(Term.CONTEXT),
            pair_s=self.seconds(Term.PAIR),
            prompt_s=self.seconds(Term.PROMPT),
            beside_prefill_s=self.seconds(Term.BESIDE_PREFILL),
            small_token_s=self.seconds(Term.SMALL_TOKEN) * self.small_passes,
            prefill_floor_s=self.seconds(Term.LAUNCH),
            graph_floor_s=self.seconds(Term.GRAPH_LAUNCH),
            launch_sequence_s=self.seconds(Term.LAUNCH_SEQUENCE),
            decode_launch_s=self.seconds(Term.DECODE_LAUNCH) * self.overlaps,
            graph_tokens=self.graph_tokens,
            request_s=(request_s := min(self.seconds(Term.TRANSIT), self.seconds(Term.REQUEST))),
            tokenizing_s=self.seconds(Term.TRANSIT_TOKEN),
            streaming_s=self.seconds(Term.STREAMING),
            turns=self.seconds(Term.INTAKE) / self.seconds(Term.STREAMING),
            quiet_delay_s=self.seconds(Term.QUIET_INTAKE),
            return_s=self.seconds(Term.TRANSIT) - request_s,
        )

    def slowed(self, device: float, host: float) -> "StepModel":
        logs = self.logs.copy()
        logs[: Term.LAUNCH] += np.log(device)
        logs[Term.LAUNCH : len(Term)] += np.log(host)
        return replace(self, logs=logs)

    def with_api_work(self, factor: float) -> "StepModel":
        logs = self.logs.copy()
        logs[[Term.STREAMING, Term.REQUEST]] += np.log(factor)
        return replace(self, logs=logs)

    def _curve(self, tokens: Floats, reading: Term, token: Term, factors: slice) -> Floats:
        place, knots = (
            np.log2(np.maximum(tokens, 1)),
            np.log2(BATCHES if factors == DECODE_FACTORS else SIZES),
        )
        reading_s = self.seconds(reading) * np.interp(place, np.log2(SIZES), self.read)
        multiplying_s = self.seconds(token) * tokens
        both_s = (np.hypot if self.on_accelerator else np.add)(reading_s, multiplying_s)
        return np.asarray(both_s * np.exp(np.interp(place, knots, self.logs[factors])))


def weights_read(shape: ModelShape | None) -> Floats:
    """More tokens select more experts."""
    if not shape:
        return np.ones(len(SIZES))
    read = np.array([step_cost(shape, Step(sequences=n)).traffic.weights for n in SIZES.tolist()])
    return np.asarray(read / read[0] if read[0] else np.ones(len(SIZES)))
