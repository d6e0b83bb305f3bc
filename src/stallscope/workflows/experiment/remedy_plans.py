"""The plans that test a diagnosis's remedies."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from stallscope.comparison.metrics import Criterion
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.results import Diagnosis
from stallscope.errors import InputError
from stallscope.experiments.commands import apply_change, is_shell_script
from stallscope.experiments.plan import Plan, with_warm_up
from stallscope.experiments.writing import UNWRITABLE, levels_of, write_plan
from stallscope.load.options import Load
from stallscope.load.toml import read_toml
from stallscope.workflows.pages import run_name

WORKLOAD = "load"

_PLANS = "plans"


@dataclass(frozen=True)
class DiagnosedSetup:
    """What was diagnosed. The `command` is empty unless stallscope started the server."""

    url: str
    command: tuple[str, ...]
    load: Load
    metrics: str | None
    ready_timeout_s: float | None
    # Those of the client, which the command may repeat under any flag.
    secrets: frozenset[str] = frozenset()

    def without_no_ops(self, remedy: Remedy) -> Remedy:
        """Without the changes that would leave the command as it is."""
        command = self.command
        changes = tuple(
            c for c in remedy.changes if sorted(apply_change(command, c)) != sorted(command)
        )
        return msgspec.structs.replace(remedy, changes=changes) if command else remedy

    def plan_for(self, remedy: Remedy, diagnosis: Diagnosis) -> Plan:
        load = with_warm_up(self.load)
        if load.find_max_rate:
            rates = [stage.rate_per_s for stage in diagnosis.stages if stage.rate_per_s]
            load = replace(load, find_max_rate=False, rate=sorted(rates)[-2:])
        return Plan(
            hypothesis=f"Removing {remedy.cause} improves {remedy.metric}.",
            predicted_speedup=max(remedy.predicted_speedup, 0.01),
            criterion=Criterion(remedy.metric),
            url=self.url,
            command=() if is_shell_script(self.command) else self.command,
            metrics=self.metrics,
            ready_timeout_s=self.ready_timeout_s,
            start_s=diagnosis.startup.total_s if diagnosis.startup else None,
            load_s=sum(stage.duration_s for stage in diagnosis.stages),
            workloads={WORKLOAD: load},
            factors=[levels_of(remedy)],
        )


def with_plans(diagnosis: Diagnosis, setup: DiagnosedSetup, directory: Path) -> Diagnosis:
    """A plan that cannot be written is a warning."""
    remedies = [r for r in map(setup.without_no_ops, diagnosis.remedies) if r.changes]
    try:
        for remedy in remedies:
            plan = setup.plan_for(remedy, diagnosis)
            write_plan(plan, plan_file(directory, remedy), setup.secrets)
    except UNWRITABLE as error:
        warnings = (*diagnosis.warnings, f"A plan was not written: {error}.")
        diagnosis = msgspec.structs.replace(diagnosis, warnings=warnings)
    return with_stored_plans(diagnosis, directory)


def with_stored_plans(diagnosis: Diagnosis, directory: Path) -> Diagnosis:
    def located(remedy: Remedy) -> Remedy:
        try:
            server = read_toml(file := plan_file(directory, remedy)).get("server")
        except InputError:
            return remedy
        has_command = isinstance(server, dict) and "command" in server
        return msgspec.structs.replace(remedy, plan=run_name(file), has_command=has_command)

    return msgspec.structs.replace(diagnosis, remedies=tuple(map(located, diagnosis.remedies)))


def plan_file(directory: Path, remedy: Remedy) -> Path:
    return directory / _PLANS / f"{remedy.cause}.toml"
