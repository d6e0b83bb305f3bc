"""What `diagnose --prove` adds to the first diagnosis, which is the proof's first trial."""

import time
from pathlib import Path

from stallscope.diagnosis.results import Diagnosis
from stallscope.engines.address import Address, KeySource
from stallscope.errors import InputError
from stallscope.experiments.commands import is_shell_script
from stallscope.experiments.plan import with_warm_up
from stallscope.load.checks import MAX_SECONDS, check_number
from stallscope.load.options import Load
from stallscope.run.experiment import Answer
from stallscope.workflows.experiment.proving import CommandRuns, Prover
from stallscope.workflows.experiment.remedy_plans import DiagnosedSetup
from stallscope.workflows.experiment.runner import Announce, normalised_path
from stallscope.workflows.experiment.trial import Client, ask
from stallscope.workflows.instruments import Access

_DEFAULT_BUDGET_S = 1800.0


class FirstTrial:
    def __init__(
        self,
        address: Address,
        load: Load,
        access: Access,
        prove: bool,
        budget_s: float | None,
        announce: Announce | None,
    ) -> None:
        check_number("time-budget", budget_s, MAX_SECONDS)
        if not prove:
            raise InputError("--time-budget needs --prove")
        if not access.launch:
            raise InputError(
                "--prove changes only a server that it starts; give its command after --"
            )
        if is_shell_script(access.launch):
            raise InputError("--prove cannot edit a command inside `sh -c`; give it directly")
        if access.deep or access.kernels or access.profile or load.find_max_rate:
            raise InputError(
                "--prove goes without --deep, --kernels, --profile and --find-max-rate"
            )
        self.load = with_warm_up(load)
        self._address, self._announce = address, announce or (lambda line: None)
        self._started, self._budget_s = time.monotonic(), budget_s or _DEFAULT_BUDGET_S
        self._answers: tuple[Answer, ...] = ()

    def ask_for_answers(self) -> None:
        self._answers = ask(self._address, self.load)

    def prove(self, diagnosis: Diagnosis, setup: DiagnosedSetup, run: Path) -> Diagnosis:
        if not self._answers:
            return diagnosis
        address = self._address
        key = address.api_key if address.key_source is KeySource.NAMED else None
        client = Client(key, dict(address.extra_headers), address.ca_file)
        first = CommandRuns(
            setup, (normalised_path(run, "."),), self._answers, time.monotonic() - self._started
        )
        return Prover(first, run, client, self._budget_s, self._announce).prove(diagnosis)
