"""The kernels of one decode step, from the commonest batch in the last kernel window."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stallscope.engines.vllm import padded_batch
from stallscope.run.probe_tables import Kernel, KernelWindow
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats, Intervals, groups, run_seconds
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.steps import Steps
from stallscope.timeline.trace.names import Family, family_of, samples_tokens

_FEWEST_STEPS = 4
_CLASSES = {
    Family.MATMUL: "matmul",
    Family.ATTENTION: "attention",
    Family.EXPERTS: "experts",
    Family.COLLECTIVE: "communication",
    Family.HOST_COPY: "copies",
    Family.DEVICE_COPY: "copies",
}


@dataclass(frozen=True)
class DecodeKernels:
    """Another size may get another kernel, so this holds only for the steps that are `alike`.

    `took_s` has each kernel's times in so many `steps`, at the full clock.
    """

    tokens: int
    alike: Flags
    steps: int
    took_s: dict[str, Floats]

    def in_step_s(self, names: Iterable[str]) -> float:
        return sum(_undisturbed_s(self.took_s[name]) for name in names) / self.steps

    def as_ran_s(self, names: Iterable[str]) -> float:
        """Also with the few layers that are slow, as those with weights in the host's memory."""
        return sum(float(self.took_s[name].sum()) for name in names) / self.steps

    def longest(self, names: Iterable[str]) -> str:
        return max(names, key=lambda name: self.in_step_s([name]))

    def by_class(self) -> dict[str, list[str]]:
        classes: dict[str, list[str]] = {}
        for name in self.took_s:
            family = family_of(name, name.startswith(("Memcpy", "Memset")))
            other = "sampling" if samples_tokens(name) else "elementwise"
            classes.setdefault(_CLASSES.get(family, other), []).append(name)
        return classes


def find_decode_kernels(
    run: Run, steps: Steps, periods: Periods, decoding: Flags, clock_share: Floats
) -> DecodeKernels | None:
    if not (windows := run.rows(KernelWindow)):
        return None
    opened_s, closed_s = run_seconds(run, [windows[-1].start_ns, windows[-1].end_ns])
    # The steps at its ends are recorded in part.
    seen = np.flatnonzero((periods.start_s > opened_s) & (periods.end_s < closed_s))[1:-1]
    sizes = np.array([padded_batch(tokens) for tokens in steps.tokens.tolist()]) * decoding
    tokens = int(np.bincount(sizes[seen], minlength=1).argmax())
    if not tokens or len(seen := seen[sizes[seen] == tokens]) < _FEWEST_STEPS:
        return None
    spans = Intervals.of_rows(run, Kernel)
    own = np.isin(periods.at(spans.start_s), seen) & (run.column(Kernel, "pid") == windows[-1].pid)
    took_s = spans.length_s[own] * clock_share[seen].mean()
    named = {name: took_s[rows] for name, rows in groups(run.column(Kernel, "name")[own]).items()}
    return DecodeKernels(tokens, sizes == tokens, len(seen), named) if named else None


def _undisturbed_s(times_s: Floats) -> float:
    """A few kernels hold another process's whole time slice. Up and down may share a name."""
    return float(np.minimum(times_s, np.quantile(times_s, 0.75)).sum())
