"""A case's ground truth: what was injected and measured. The analysis never reads it."""

from pathlib import Path

import msgspec

from stallscope.errors import InputError

TRUTH_FILE = "truth.json"
RUN_DIRECTORY = "run"
METRICS_FILE = "metrics.prom"

_MAX_BYTES = 2**16
# A fault whose removal gained less than this, for whole requests and first tokens alike, was none.
_MIN_EFFECT = 1.15


class Truth(msgspec.Struct, frozen=True):
    """A speedup is against the mean of two runs with the faults fixed, one before and one after.

    `control_ratio` is the slower of those two over the faster, which shows the machine's noise.
    """

    engine: str
    seed: int
    kind: str
    how: str
    causes: tuple[str, ...]
    measured_speedup: float | None = None
    measured_ttft_speedup: float | None = None
    control_ratio: float | None = None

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
        return bool(gains) and max(gains) < _MIN_EFFECT


def write_truth(directory: Path, truth: Truth) -> None:
    (directory / TRUTH_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(truth)) + b"\n")


def read_truth(directory: Path) -> Truth:
    try:
        with (directory / TRUTH_FILE).open("rb") as file:
            return msgspec.json.decode(file.read(_MAX_BYTES), type=Truth)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {directory / TRUTH_FILE}: {error}") from error
