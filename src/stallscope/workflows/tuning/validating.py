"""Tries a table in a real server, as an experiment, and cuts it back to what holds there."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stallscope.comparison.metrics import Criterion
from stallscope.errors import InputError, Interrupted
from stallscope.experiments.commands import as_command, flag_value
from stallscope.experiments.plan import Level, Plan, with_warm_up
from stallscope.launch.server import DEFAULT_READY_TIMEOUT_S, check_launch
from stallscope.load.checks import check_count
from stallscope.load.options import Load
from stallscope.run.documents import replace_file
from stallscope.run.experiment import Change
from stallscope.run.stored import read_document
from stallscope.run.tuning import Table
from stallscope.tuning import messages
from stallscope.tuning.cutting import MARGIN, cut_back
from stallscope.tuning.engine import require_backend
from stallscope.tuning.results import Validation
from stallscope.tuning.tables import variables_for, write_table
from stallscope.workflows.experiment.api import analyse_experiment
from stallscope.workflows.experiment.runner import (
    Announce,
    ExperimentRunner,
    RunCache,
    open_experiment,
)
from stallscope.workflows.experiment.trial import Client
from stallscope.workflows.tuning.judging import PREFILL, STREAMS, judge_table

_VALIDATION_FILE = "validation.json"

_STREAMS = (*range(1, 9), 16, 32)
_STAGE_S = 1.5
_LONG_PROMPT_TOKENS = 3000
_MOST_REPEATS, _MOST_BACKENDS = 100, 16
_NAME = re.compile(r"[a-z][a-z0-9_]{0,40}|[A-Z][A-Z0-9_]{0,40}")
# As a flag of its own, or inside `--kernel-config`.
_BACKEND = re.compile(r"""(?:--|[."'])moe[-_]backend["'\s:=]+([\w-]+)""")
# What `all` stands for. Those that cannot serve a model fail to start, and are listed so.
_BACKENDS = (
    "marlin triton_unfused flashinfer_cutlass humming deep_gemm FLASH_ATTN FLASHINFER TRITON_ATTN"
)


@dataclass(frozen=True)
class Server:
    """As the user gave it. It is checked at once, before a search takes minutes."""

    command: Sequence[str]
    given_url: str | None
    client: Client
    repeats: int
    ready_timeout_s: float | None
    backends: Sequence[str]

    def __post_init__(self) -> None:
        given_s, command = self.ready_timeout_s, self.command
        for backend in _BACKEND.findall(" ".join(command))[-1:]:
            require_backend(backend)
        check_count("repeats", self.repeats or 0, 2, _MOST_REPEATS)
        if len(self.backends) > _MOST_BACKENDS or not all(map(_NAME.fullmatch, self.backends)):
            raise InputError(
                f"--backends takes all, or up to {_MOST_BACKENDS} of vLLM's names: of back ends "
                "for experts in lower case, and for attention in upper case"
            )
        check_launch(
            command if isinstance(command, str) else as_command(command),
            self.client.address(self.url),
            DEFAULT_READY_TIMEOUT_S if given_s is None else given_s,
        )

    @property
    def url(self) -> str:
        return self.given_url or f"http://127.0.0.1:{flag_value(self.command, '--port') or 8000}"


def validate(table: Table, server: Server, run: Path, announce: Announce, html: bool) -> None:
    """Leaves in `run` what is left of the table, and why."""
    tried, directory = (run / _folder(kind, table) for kind in ("tried", "validation"))
    plan = _plan(server, variables_for(table, tried))
    with open_experiment(directory, plan.manifest()):
        store_table(table, run)
        write_table(table, tried)
        try:
            for _ in ExperimentRunner(plan, directory, server.client, announce).rounds():
                pass
        except Interrupted:
            raise Interrupted(run) from None
        run_cache = RunCache()
        replace_file(run / _VALIDATION_FILE, judge_table(table, directory, run_cache))
        store_table(table, run)
        analyse_experiment(directory, directory, html, run_cache)


def store_table(table: Table, run: Path) -> None:
    """What a server has cut from this very table stays cut."""
    validation = stored_validation(run)
    if validation and validation.run == _folder("validation", table):
        table = msgspec.structs.replace(table, table=cut_back(table.table, validation.cuts))
    else:
        (run / _VALIDATION_FILE).unlink(missing_ok=True)
    write_table(table, run)


def stored_validation(run: Path) -> Validation | None:
    file = run / _VALIDATION_FILE
    return read_document(file, Validation, "delete it") if file.is_file() else None


def _folder(kind: str, table: Table) -> str:
    digest = hashlib.sha256(msgspec.json.encode(table, order="sorted")).hexdigest()
    return f"{kind}-{digest[:8]}"


def _plan(server: Server, variables: dict[str, str]) -> Plan:
    command = as_command(server.command)
    context = flag_value(command, "--max-model-len") or 2 * _LONG_PROMPT_TOKENS

    def load(streams: Sequence[int], prompt: int, answer: int, duration_s: float) -> Load:
        return with_warm_up(
            Load(
                endpoint="completions",
                concurrency=streams,
                duration=duration_s,
                input_tokens=prompt,
                output_tokens=answer,
            )
        )

    tuned = Level("table", "tuned", Change(env=variables), expect_log=messages.CONFIRMED)
    names = (
        one for name in server.backends for one in (_BACKENDS if name == "all" else name).split()
    )
    return Plan(
        hypothesis="The table shortens a step at some load, and lengthens none.",
        predicted_speedup=1.1,
        criterion=Criterion(margin=MARGIN),
        repeats=server.repeats,
        url=server.url,
        command=command,
        ready_timeout_s=server.ready_timeout_s,
        kept_messages=messages.PREFIX,
        workloads={
            STREAMS: load(_STREAMS, 8, 64, _STAGE_S),
            PREFILL: load([1], min(_LONG_PROMPT_TOKENS, context * 3 // 4), 1, 3 * _STAGE_S),
        },
        factors=[[tuned, *(_backend(name, tuned) for name in dict.fromkeys(names))]],
    )


def _backend(name: str, tuned: Level) -> Level:
    """One for attention runs with the table. One for the experts takes the table's place."""
    flags = ("--attention-backend" if name.isupper() else "--moe-backend", name)
    env = tuned.change.env if name.isupper() else {}
    return Level(tuned.factor, " ".join(flags), Change(flags=flags, env=env))
