"""A step's terms beside what each should take, and the settings that can move them."""

from collections.abc import Iterator

import msgspec

from stallscope.engines.option_kinds import kind_of
from stallscope.engines.stages import Stage
from stallscope.floors.calibration import Terms
from stallscope.run.reader import Run
from stallscope.timeline.budget import Phase
from stallscope.timeline.costs.account import Account
from stallscope.timeline.costs.phases import PhaseCost
from stallscope.timeline.costs.suspects import changed_in

_ON_DEVICE = Terms._fields[:-1]
_ORDINARY_HOST = (
    "host",
    Stage.LAUNCHING,
    Stage.SAMPLING,
    Stage.INPUTS,
    Stage.OUTPUTS,
    Stage.SCHEDULING,
    Stage.OTHER,
)


class StepTerm(msgspec.Struct, frozen=True):
    """A phase's terms add up to its usual decode step, or to the prefill of one prompt.

    The term `step`, `device` or `host` is what could not be split further.
    """

    phase: Phase
    term: str
    ms: float
    expected_ms: float | None
    floor_ms: float | None


class ChangedSetting(msgspec.Struct, frozen=True):
    """A flag or a variable that is not at its default. `value` is None where it is not stored."""

    name: str
    value: str | None
    default: str | None
    moves: str


def changed_settings(run: Run) -> tuple[ChangedSetting, ...]:
    return tuple(
        ChangedSetting(one.given_as, one.value, one.default, kind_of(one.name).value)
        for one in changed_in(run)
    )


def step_terms(account: Account) -> tuple[StepTerm, ...]:
    pairs = zip((Phase.DECODE, Phase.PREFILL), account.phases, strict=True)
    return tuple(term for phase, cost in pairs for term in _of_phase(phase, cost))


def _of_phase(phase: Phase, cost: PhaseCost) -> Iterator[StepTerm]:
    measured_s = {term: s for term, s in cost.terms_s.items() if s > 0}
    expected_s = floors_s = None
    if expected := cost.expected:
        # Of the host's work beside a GPU, only what outlasts the device's is in a step.
        waited = expected.terms._replace(host=expected.seconds - expected.terms.device)
        expected_s, floors_s = _spread(waited, measured_s), _spread(expected.least, measured_s)
    for term in sorted(measured_s, key=lambda term: -measured_s[term]):
        yield StepTerm(
            phase,
            term,
            1000 * measured_s[term],
            *(None if part_s is None else 1000 * part_s[term] for part_s in (expected_s, floors_s)),
        )


def _spread(terms: Terms, measured_s: dict[str, float]) -> dict[str, float]:
    """Each part goes to the measured term of its name, or else to the one that must hold it."""
    spread_s = dict.fromkeys(measured_s, 0.0)
    if not measured_s:
        return spread_s
    rest = next(
        (t for t in ("step", "device") if t in spread_s),
        max(measured_s, key=measured_s.__getitem__),
    )
    for name in _ON_DEVICE:
        spread_s[name if name in spread_s else rest] += getattr(terms, name)
    host = [term for term in measured_s if term in _ORDINARY_HOST] or [rest]
    for term in host:
        spread_s[term] += terms.host * measured_s[term] / sum(measured_s[t] for t in host)
    return spread_s
