"""One trial: apply a variant, start it, check it, measure it, and put everything back."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from stallscope.engines.address import Address, parse_metrics_address
from stallscope.engines.api_keys import server_address
from stallscope.engines.discovery import discover
from stallscope.engines.echoes import only_common_words
from stallscope.engines.flags import parse_flags
from stallscope.engines.logs.reading import read_log
from stallscope.errors import InputError, ServerError
from stallscope.experiments.actions import ActionFailed, applied, run_command
from stallscope.experiments.answers import AnswerSampler
from stallscope.experiments.commands import knobs_of, program_of
from stallscope.experiments.plan import Plan, Variant
from stallscope.launch.log import copy_messages, first_error, log_holds, private_log
from stallscope.launch.server import DEFAULT_READY_TIMEOUT_S, check_launch, launched
from stallscope.load.options import Load
from stallscope.observe.listener import command_line, find_server
from stallscope.run.experiment import Answer, Check, Failure, Standing, Trial
from stallscope.run.manifest import Ending, Manifest
from stallscope.run.startup import Phase
from stallscope.run.stored import read_manifest
from stallscope.workflows.instruments import Access
from stallscope.workflows.recording import record

_OUT_OF_MEMORY = re.compile(
    rb"(?i)out ?of ?memory|failed to allocate|cannot allocate memory|bad_alloc|MemoryError"
    rb"|no available memory|available KV cache memory \(|less than desired GPU memory"
)
_KILLED = "status 137"


@dataclass(frozen=True)
class Client:
    """What the user gave for reaching the plan's servers."""

    api_key: str | None
    headers: dict[str, str]
    ca_file: str | None

    def address(self, url: str) -> Address:
        return server_address(url, self.api_key, self.headers, self.ca_file)


def check_variants(plan: Plan, client: Client) -> None:
    """Skips a variant with an `apply` command, which may yet build or start its server."""
    for variant in plan.variants():
        address = client.address(variant.url)
        if plan.metrics:
            parse_metrics_address(plan.metrics, address)
        if any(level.action and not level.action.after_start for level in variant.levels):
            continue
        if variant.command:
            timeout_s = plan.ready_timeout_s or DEFAULT_READY_TIMEOUT_S
            check_launch([program_of(variant.command)], address, timeout_s)
        else:
            load = next(iter(plan.workloads.values()))
            discover(address, load.model, load.timeout)


def ask(address: Address, load: Load) -> tuple[Answer, ...]:
    found = discover(address, load.model, load.timeout)
    return AnswerSampler(address, found.engine, found.model, load.endpoint, load.timeout).ask_all()


class TrialRunner:
    def __init__(
        self, plan: Plan, variant: Variant, repeat: int, directory: Path, client: Client
    ) -> None:
        self._plan, self._variant, self._repeat, self._directory = plan, variant, repeat, directory
        self._address = client.address(variant.url)
        self._folder = directory / variant.spec.folder
        self._messages = self._folder / f"server-{repeat}.log"
        self._variables = {"STALLSCOPE_URL": self._address.full_url}
        self._phase: Literal["start", "load"] = "start"
        self._runs: dict[str, str] = {}

    @property
    def files(self) -> list[Path]:
        return [self._messages, *map(self._run_path, self._plan.workloads)]

    def run(self, *, with_answers: bool) -> Trial:
        with private_log("server") as log, private_log("commands") as commands_log:
            self._log, self._commands_log = log, commands_log
            trial = self._run(with_answers)
            if self._plan.kept_messages and log.used:
                log.redact()
                copy_messages(log.source, self._plan.kept_messages, self._messages)
            if trial.failure:
                log.kept = commands_log.kept = True
        return trial

    def _run(self, with_answers: bool) -> Trial:
        started, failure = time.monotonic(), None
        checks: tuple[Check, ...] = ()
        answers: tuple[Answer, ...] = ()
        self._folder.mkdir(exist_ok=True)
        try:
            with ExitStack() as stack:
                root = self._start_server(stack)
                for name, load in self._plan.workloads.items():
                    self._measure(name, load)
                # After the load, so that a trial with them measures what one without does.
                if with_answers:
                    answers = ask(self._address, next(iter(self._plan.workloads.values())))
                checks = (*self._settings_checks(root), *self._own_checks())
        except ActionFailed as error:
            failure = Failure(error.phase, str(error))
        except ServerError as error:
            failure = self._failure(str(error))
        return Trial(
            variant=self._variant.spec.name,
            repeat=self._repeat,
            seconds=time.monotonic() - started,
            runs=self._runs,
            failure=failure,
            checks=checks,
            answers=answers,
        )

    def _start_server(self, stack: ExitStack) -> int | None:
        variant, timeout_s = self._variant, self._plan.ready_timeout_s or DEFAULT_READY_TIMEOUT_S
        actions = [level.action for level in variant.levels if level.action]
        for action in (action for action in actions if not action.after_start):
            stack.enter_context(applied(action, self._variables, self._commands_log))
        if variant.command:
            check_launch(variant.command, self._address, timeout_s)
            stack.enter_context(launched(variant.command, self._address, self._log, timeout_s))
        root = find_server(self._address, None)
        self._variables |= {"STALLSCOPE_PID": str(root)} if isinstance(root, int) else {}
        for action in (action for action in actions if action.after_start):
            stack.enter_context(applied(action, self._variables, self._commands_log))
        self._phase = "load"
        return root if isinstance(root, int) else None

    def _run_path(self, workload: str) -> Path:
        return self._folder / workload / str(self._repeat)

    def _measure(self, name: str, load: Load) -> None:
        path, metrics = self._run_path(name), self._plan.metrics
        direct = parse_metrics_address(metrics, self._address) if metrics else None
        log = self._log.source if self._logged_phases() is not None else None
        access = Access(log=log, trials=False)
        recording = record(self._address, load, access, out=path, progress=None, metrics=direct)
        self._runs[name] = path.relative_to(self._directory).as_posix()
        if recording.write_error:
            raise InputError(f"cannot write to {path}: {recording.write_error}")
        if read_manifest(path, Manifest).ending is Ending.SERVER_GONE:
            raise ServerError("the server died under load")
        if not recording.succeeded:
            raise ServerError(f"every request failed: {recording.failure}")

    def _logged_phases(self) -> list[Phase] | None:
        with suppress(InputError):
            phases_s = read_log(self._log.source).phases_s
            return [phase for phase in Phase if phase in phases_s and phase is not Phase.OTHER]
        return None

    def _failure(self, reason: str) -> Failure:
        if not self._log.used:
            return Failure(self._phase, reason)
        if self._phase == "start" and (phases := self._logged_phases()):
            reason = f"after {phases[-1]}, {reason}"
        if self._phase == "load":
            reason += f"; its log is {self._log.path}"
        self._log.redact()
        if line := first_error(self._log.source):
            # Once it has served, a line may quote any prompt.
            reason += f". It says: {line if self._phase == 'start' else only_common_words(line)}"
        return Failure(
            self._phase, reason, _KILLED in reason or log_holds(self._log.source, _OUT_OF_MEMORY)
        )

    def _settings_checks(self, root: int | None) -> Iterator[Check]:
        """A wrapper may drop what it was given, and a container hides its process."""
        variant, (knobs, _) = self._variant, knobs_of(self._variant.command)
        arguments, environment = _invocation(root)
        seen = {name: value for name, value, _ in parse_flags(arguments, knobs_of(arguments)[0])}
        asked = {name: value for name, value, _ in parse_flags(variant.change.flags, knobs)}
        is_engine = bool(knobs_of(arguments)[0].programs) or _ends_alike(arguments, variant.command)
        for flag in variant.spec.flags:
            arrived = seen.get(flag, "") == asked[flag] if flag in asked else flag not in seen
            # A program that we do not know may spell its flags in other ways.
            known = is_engine and (bool(knobs.programs) or arrived or flag.startswith("--"))
            yield _setting_check(flag, arrived, known, "command line")
        for name, value in (dict.fromkeys(variant.change.unset) | variant.change.env).items():
            yield _setting_check(name, environment.get(name) == value, is_engine, "environment")

    def _own_checks(self) -> Iterator[Check]:
        for level in self._variant.levels:
            if level.check:
                status = run_command(level.check, self._variables, self._commands_log)
                yield _confirmed_if(
                    level.label, status == 0, f"its check exited with status {status}"
                )
            elif level.action and not level.expect_log:
                yield Check(level.label, Standing.UNSEEN, "give it a check command")
            if level.expect_log:
                expected = re.compile(re.escape(level.expect_log.encode()))
                found = log_holds(self._log.source, expected)
                yield _confirmed_if(
                    level.label, found, f"the log {'has' if found else 'lacks'} its text"
                )


def _invocation(root: int | None) -> tuple[list[str], dict[str, str]]:
    with suppress(psutil.Error, OSError):
        if root is not None:
            return command_line(root), psutil.Process(root).environ()
    return [], {}


def _ends_alike(arguments: Sequence[str], command: Sequence[str]) -> bool:
    return bool(arguments) and list(arguments[-1:]) == list(command[-1:])


def _setting_check(setting: str, arrived: bool, known: bool, where: str) -> Check:
    if not known:
        return Check(setting, Standing.UNSEEN, "the engine's process was not seen")
    if arrived:
        return Check(setting, Standing.PASSED, f"the server's {where} is as asked")
    return Check(setting, Standing.IGNORED, f"the server's {where} is not as asked")


def _confirmed_if(setting: str, proved: bool, evidence: str) -> Check:
    return Check(setting, Standing.CONFIRMED if proved else Standing.IGNORED, evidence)
