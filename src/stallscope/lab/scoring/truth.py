"""A case's ground truth: what was injected and measured. The analysis never reads it."""

import msgspec

TRUTH_FILE = "truth.json"
RUN_DIRECTORY = "run"
METRICS_FILE = "metrics.prom"
LOG_FILE = "server.log"
# Opens the kind of a case whose settings were drawn at random.
DRAWN = "random-"

# A fault whose removal gained less than this, for whole requests and first tokens alike, was none.
_MIN_EFFECT = 1.15


class Truth(msgspec.Struct, frozen=True):
    """A speedup is against the mean of two runs with the faults fixed, one before and one after.

    `control_ratio` is the slower of those two over the faster, which shows the machine's noise.
    A drawn case has no `causes`. It has the names of its `culprits`, unless it is a decoy, and of
    the `bystanders` that were drawn with them.
    """

    engine: str
    seed: int
    kind: str
    how: str
    causes: tuple[str, ...]
    measured_speedup: float | None = None
    measured_ttft_speedup: float | None = None
    control_ratio: float | None = None
    culprits: tuple[str, ...] = ()
    bystanders: tuple[str, ...] = ()

    @property
    def is_drawn(self) -> bool:
        return self.kind.startswith(DRAWN)

    @property
    def delays_first_token_only(self) -> bool:
        return self.causes == ("proxy-buffering",)

    @property
    def gain(self) -> float | None:
        """What a prediction is compared with."""
        return self.measured_ttft_speedup if self.delays_first_token_only else self.measured_speedup

    @property
    def too_weak(self) -> bool:
        gains = [gain for gain in (self.measured_speedup, self.measured_ttft_speedup) if gain]
        return bool(gains) and not self.is_drawn and max(gains) < _MIN_EFFECT
