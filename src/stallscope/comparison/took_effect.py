"""Whether a variant's settings were really in effect."""

from collections.abc import Sequence

from stallscope.comparison.conditions import option_name
from stallscope.comparison.samples import RunSample
from stallscope.engines.catalogue import engine_named
from stallscope.engines.defaults import defaults_of
from stallscope.run.experiment import Check, Standing, Trial, VariantSpec

# These are reported in the unit of their flags.
_AS_GIVEN = ("slots", "threads", "step_tokens", "block_size")


def check_settings(
    spec: VariantSpec, trials: Sequence[Trial], own: RunSample, baseline: RunSample
) -> tuple[Check, ...]:
    """What the engine reports outranks what a trial saw of its process, and a miss in any trial."""
    checks: dict[str, Check] = {}
    for check in (check for trial in trials for check in trial.checks):
        if check.setting not in checks or check.standing is Standing.IGNORED:
            checks[check.setting] = check
    shown_by = engine_named(own.diagnosis.engine).knobs.shown_by
    for flag, asked in spec.flags.items():
        name = shown_by.get(flag, "")
        now, before = own.reported.get(name), baseline.reported.get(name)
        if now is None or (before is None and name not in _AS_GIVEN):
            continue
        took = now != before
        if asked is not None and asked > 0 and name in _AS_GIVEN:
            took = now == str(asked)
        evidence = f"the engine reports {name} {now}"
        evidence += (
            ", as in the baseline"
            if now == before
            else f", and {before} in the baseline" * bool(before)
        )
        checks[flag] = Check(flag, Standing.CONFIRMED if took else Standing.IGNORED, evidence)
    return tuple(checks.values())


def intended_conditions(spec: VariantSpec, own: RunSample) -> list[str]:
    engine = engine_named(own.diagnosis.engine)
    names = [engine.knobs.shown_by.get(flag) for flag in spec.flags]
    names += [engine.flags.get(flag) for flag in spec.flags]
    long_names = defaults_of(engine.name).names
    options = [option_name(long_names.get(one, one)) for one in (*spec.flags, *spec.variables)]
    return [*spec.intended, *spec.variables, *options, *(f"setting.{n}" for n in names if n)]
