"""What an experiment stores beside its runs. No command line, prompt or answer is in it."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from stallscope.run.documents import replace_file
from stallscope.run.manifest import FORMAT_VERSION, Count, Positive
from stallscope.run.stored import command_of, read_document, read_manifest, reading

EXPERIMENT_COMMAND = "experiment"
BASELINE = "baseline"
BISECT_COMMAND, BISECT_FILE = "bisect", "bisect.json"
# In the run of `diagnose --prove`: its decisions, and the folder of its experiments.
PROOF_FILE, PROOF_FOLDER = "proof.json", "proof"


class Change(msgspec.Struct, frozen=True):
    """`flags` are words for the server's command, where they replace the same flags."""

    flags: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    env: dict[str, str] = {}
    unset: tuple[str, ...] = ()

    def __add__(self, other: "Change") -> "Change":
        env, unset = self.env | other.env, self.unset + other.unset
        return Change(self.flags + other.flags, self.drop + other.drop, env, unset)


class VariantSpec(msgspec.Struct, frozen=True):
    """`levels` has a label for each factor that is on.

    `flags` has the long names of the flags that are set, with the value only if it is a number.
    """

    name: str
    folder: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.+=-]*$")]
    levels: dict[str, str]
    ablation: bool
    flags: dict[str, int | None]
    variables: tuple[str, ...]
    # Other conditions that the variant is meant to change.
    intended: tuple[str, ...]


class BisectManifest(msgspec.Struct, frozen=True, kw_only=True):
    """`digest` identifies the commands and the load."""

    format_version: int = FORMAT_VERSION
    command: str = BISECT_COMMAND
    digest: str


class ExperimentManifest(msgspec.Struct, frozen=True, kw_only=True):
    """`digest` identifies the plan."""

    format_version: int = FORMAT_VERSION
    command: str = EXPERIMENT_COMMAND
    digest: str
    hypothesis: str
    predicted_speedup: Positive
    metric: str
    margin: Positive
    repeats: Count
    workloads: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    # The first is the baseline.
    variants: Annotated[tuple[VariantSpec, ...], msgspec.Meta(min_length=2)]

    def is_done_by(self, trials: "Sequence[Trial]") -> bool:
        """A variant that failed is not tried again, unless it is the baseline."""
        failed = {trial.variant for trial in trials if trial.failure}
        counts = Counter(trial.variant for trial in trials)
        return BASELINE not in failed and all(
            spec.name in failed or counts[spec.name] >= self.repeats for spec in self.variants
        )


class Failure(msgspec.Struct, frozen=True):
    phase: Literal["apply", "start", "load", "undo"]
    reason: str
    out_of_memory: bool = False

    def stops_experiment(self, variant: str) -> bool:
        """True if the baseline failed, or if later trials would run with the change still on."""
        return variant == BASELINE or self.phase == "undo"


class Standing(StrEnum):
    CONFIRMED = "confirmed"
    # The setting reached the server's process, but the engine does not report it.
    PASSED = "passed"
    UNSEEN = "unseen"
    IGNORED = "ignored"


class Check(msgspec.Struct, frozen=True):
    setting: str
    standing: Standing
    evidence: str


class Position(msgspec.Struct, frozen=True):
    """One output token and its top logprobs. Tokens are stored as checksums."""

    token: int
    likeliest: dict[int, float | None]


class Answer(msgspec.Struct, frozen=True):
    """The output for one fixed prompt. It is empty if the server refused or failed (`broke`)."""

    prompt: int
    batched: bool
    positions: tuple[Position, ...] = ()
    broke: bool = False


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One start of a variant.

    `runs` has each workload's directory, relative to the experiment's.
    """

    variant: str
    repeat: int
    seconds: float
    runs: dict[str, str] = {}
    failure: Failure | None = None
    checks: tuple[Check, ...] = ()
    answers: tuple[Answer, ...] = ()


def is_experiment(path: Path) -> bool:
    return command_of(path) == EXPERIMENT_COMMAND


def trial_file(directory: Path, variant: VariantSpec, repeat: int) -> Path:
    return directory / variant.folder / f"trial-{repeat}.json"


def write_trial(directory: Path, variant: VariantSpec, trial: Trial) -> None:
    (directory / variant.folder).mkdir(exist_ok=True)
    replace_file(trial_file(directory, variant, trial.repeat), trial)


def read_experiment(directory: Path) -> tuple[ExperimentManifest, list[Trial]]:
    with reading(directory):
        manifest = read_manifest(directory, ExperimentManifest)
        files = (
            file
            for variant in manifest.variants
            for file in (directory / variant.folder).glob("trial-*.json")
        )
        trials = (read_document(file, Trial, "delete it to run it again") for file in files)
        return manifest, sorted(trials, key=lambda trial: trial.repeat)
