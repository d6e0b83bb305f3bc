"""A plan that has been checked: its variants, and the order in which they run."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallscope.comparison.metrics import Criterion
from stallscope.engines.flags import flag_values, long_name
from stallscope.experiments.commands import apply_change, knobs_of
from stallscope.load.options import Load, listed
from stallscope.run.experiment import BASELINE, Change, ExperimentManifest, VariantSpec

DEFAULT_REPEATS = 4

_FOLDER_CHARACTERS = 60
_MIN_WARM_UP = 2


@dataclass(frozen=True)
class Action:
    """Shell commands. `apply` runs before the server starts, or once it answers."""

    apply: str
    undo: str
    after_start: bool


@dataclass(frozen=True)
class Level:
    """One setting of a factor.

    The command `check` and the text `expect_log` verify that it is on.
    """

    factor: str
    label: str
    change: Change = field(default_factory=Change)
    command: tuple[str, ...] = ()
    url: str | None = None
    action: Action | None = None
    check: str | None = None
    expect_log: str | None = None
    ablation: bool = False


@dataclass(frozen=True)
class Variant:
    """Without a `command`, its server already runs."""

    spec: VariantSpec
    url: str
    command: tuple[str, ...]
    levels: tuple[Level, ...]
    change: Change


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`start_s` and `load_s` are what a start and the workloads are known to take.

    The messages of the servers' logs that begin with `kept_messages` are stored with the trials.
    """

    hypothesis: str
    predicted_speedup: float
    criterion: Criterion
    repeats: int = DEFAULT_REPEATS
    url: str
    command: tuple[str, ...]
    metrics: str | None = None
    ready_timeout_s: float | None = None
    start_s: float | None = None
    load_s: float | None = None
    kept_messages: str | None = None
    workloads: Mapping[str, Load]
    factors: Sequence[Sequence[Level]]

    def variants(self) -> list[Variant]:
        """Every combination, the baseline first."""
        choices: list[list[Level | None]] = [[None, *levels] for levels in reversed(self.factors)]
        return [
            self._variant(number, tuple(filter(None, reversed(levels))))
            for number, levels in enumerate(itertools.product(*choices))
        ]

    def schedule(self) -> Iterator[tuple[int, list[Variant]]]:
        """Each round with its number. The order ABBA BAAB cancels linear and quadratic drift."""
        variants = self.variants()
        for repeat in range(self.repeats):
            yield repeat + 1, variants[::-1] if repeat.bit_count() % 2 else variants

    def manifest(self) -> ExperimentManifest:
        # What may change when an experiment is resumed is left out.
        measured = (self.url, self.command, self.metrics, dict(self.workloads), self.factors)
        return ExperimentManifest(
            digest=hashlib.scrypt(ascii(measured).encode(), salt=b"plan", n=2**14, r=8, p=1).hex(),
            hypothesis=self.hypothesis,
            predicted_speedup=self.predicted_speedup,
            metric=self.criterion.metric,
            margin=self.criterion.margin,
            repeats=self.repeats,
            workloads=tuple(self.workloads),
            variants=tuple(variant.spec for variant in self.variants()),
        )

    def _variant(self, number: int, levels: tuple[Level, ...]) -> Variant:
        change = sum((level.change for level in levels), Change())
        command = next((level.command for level in levels if level.command), self.command)
        url = next((level.url for level in levels if level.url), self.url)
        knobs, _ = knobs_of(command)
        present = flag_values(command, knobs)
        flags: dict[str, int | None] = {
            name: None for flag in change.drop if (name := long_name(flag, knobs)) in present
        }
        for name, value in flag_values(change.flags, knobs).items():
            flags[name] = int(value) if re.fullmatch(r"\d{1,15}", value) else None
        name = " + ".join(level.label for level in levels) or BASELINE
        slug = re.sub(r"[^\w.+=]+", "-", name.replace(" + ", "+"), flags=re.ASCII).strip("-")
        spec = VariantSpec(
            name=name,
            folder=f"{number}-{slug[:_FOLDER_CHARACTERS]}",
            levels={level.factor: level.label for level in levels},
            ablation=any(level.ablation for level in levels),
            flags=flags,
            variables=(*change.env, *change.unset),
            intended=("server.url",) if url != self.url else (),
        )
        return Variant(spec, url, apply_change(command, change) if command else (), levels, change)


def with_warm_up(load: Load) -> Load:
    """By default, a fresh server first gets one round at the highest concurrency of any stage."""
    if load.warmup is not None:
        return load
    widest = max(level or 1 for level in listed(load.concurrency))
    return replace(load, warmup=max(widest if load.rate is None else 0, _MIN_WARM_UP))
