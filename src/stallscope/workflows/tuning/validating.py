"""Tries a table in a real server, as an experiment, and cuts it back to what holds there."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stallscope.analysis.settings import reported_settings
from stallscope.comparison.experiment_results import Experiment, Status, VariantResult
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.stages import judge
from stallscope.errors import InputError, Interrupted
from stallscope.experiments.commands import as_command, flag_value
from stallscope.experiments.plan import Level, Plan, warmed
from stallscope.launch.server import DEFAULT_READY_TIMEOUT_S, check_launch
from stallscope.load.options import Load
from stallscope.run.experiment import Change, read_experiment
from stallscope.run.probe_tables import Setting
from stallscope.run.reader import read_run
from stallscope.run.tuning import Table
from stallscope.run.watch import replace_file
from stallscope.tuning import messages
from stallscope.tuning.cutting import MARGIN, cut_back, cuts_for, withdrawn
from stallscope.tuning.results import ServerLoad, Validation
from stallscope.tuning.tables import variables_for, write_table
from stallscope.workflows.experiment.api import analyse_experiment
from stallscope.workflows.experiment.conducting import Announce, Conductor, joined, opened
from stallscope.workflows.experiment.trial import Client

VALIDATION_FILE = "validation.json"

_STREAMS = (*range(1, 9), 16, 32)
_STAGE_S = 1.5
_LONG_PROMPT_TOKENS = 3000
_MOST_REPEATS = 100


@dataclass(frozen=True)
class Server:
    url: str
    command: Sequence[str]
    client: Client
    repeats: int
    ready_timeout_s: float | None

    def check(self) -> None:
        if not (isinstance(self.repeats, int) and 2 <= self.repeats <= _MOST_REPEATS):
            raise InputError(f"--repeats must be a whole number from 2 to {_MOST_REPEATS}")
        timeout_s = (
            DEFAULT_READY_TIMEOUT_S if self.ready_timeout_s is None else self.ready_timeout_s
        )
        command = self.command if isinstance(self.command, str) else as_command(self.command)
        check_launch(command, self.client.address(self.url), timeout_s)


def validate(table: Table, server: Server, run: Path, announce: Announce, html: bool) -> None:
    """Leaves in `run` what is left of the table, and why."""
    name = hashlib.sha256(msgspec.json.encode(table)).hexdigest()[:8]
    tried, directory = run / f"tried-{name}", run / f"validation-{name}"
    plan = _plan(server, variables_for(table, tried))
    with opened(directory, plan.manifest()):
        write_table(table, tried)
        try:
            for _ in Conductor(plan, directory, server.client, announce).rounds():
                pass
        except Interrupted:
            raise Interrupted(run) from None
        validation = judge_table(table, analyse_experiment(directory, directory, html), directory)
        left = cut_back(table.table, validation.cuts)
        write_table(msgspec.structs.replace(table, table=left), run)
        replace_file(run / VALIDATION_FILE, validation)


def _plan(server: Server, variables: dict[str, str]) -> Plan:
    command = as_command(server.command)
    context = flag_value(command, "--max-model-len")
    prompt = min(_LONG_PROMPT_TOKENS, (context or 2**31) * 3 // 4)
    streams = Load(
        endpoint="completions",
        concurrency=_STREAMS,
        duration=_STAGE_S,
        input_tokens=8,
        output_tokens=64,
    )
    prefill = Load(endpoint="completions", duration=_STAGE_S, input_tokens=prompt, output_tokens=1)
    level = Level("table", "tuned", Change(env=variables), expect_log=messages.CONFIRMED)
    return Plan(
        hypothesis="The table shortens a step at some load, and lengthens none.",
        predicted_speedup=1.05,
        criterion=Criterion(margin=MARGIN),
        repeats=server.repeats,
        url=server.url,
        command=command,
        ready_timeout_s=server.ready_timeout_s,
        workloads={"streams": warmed(streams), "prefill": warmed(prefill)},
        factors=[[level]],
    )


def judge_table(table: Table, experiment: Experiment, directory: Path) -> Validation:
    tuned, said = experiment.variants[1], list(_plugin_lines(directory))
    base = Validation(run=directory.name, correctness=tuned.correctness)
    if error := experiment.error or _not_applied(tuned, said):
        return msgspec.structs.replace(base, error=error)
    if tuned.status is not Status.RESULT:
        cuts = withdrawn(table.table, f"with it the server {_trouble(tuned)}")
        return msgspec.structs.replace(base, cuts=tuple(cuts))
    padding = next((line for line in said if line.startswith(messages.GRAPHS)), "")
    loads = tuple(_loads(tuned, sorted(int(word) for word in padding.split() if word.isdecimal())))
    cuts = cuts_for(table.table, loads)
    if any(stage.fails_more for each in tuned.comparisons.values() for stage in each.stages):
        cuts = withdrawn(table.table, "with it more of the server's requests failed")
    left = [one for one in cut_back(table.table, cuts) if one.config]
    return msgspec.structs.replace(
        base,
        loads=loads,
        gpu_memory_bytes=tuned.comparisons["prefill"].metrics.get("gpu_memory_bytes"),
        kv_tokens=_kv_tokens(directory),
        confirmed=tuple(
            line.removeprefix(messages.CONFIRMED).strip()
            for line in dict.fromkeys(said)
            if line.startswith(messages.CONFIRMED)
        ),
        cuts=tuple(cuts),
        untested=tuple(
            str(one) for one in left if not any(one.holds(load.tokens or 0) for load in loads)
        ),
    )


def _plugin_lines(directory: Path) -> Iterator[str]:
    for log in sorted(
        (directory / read_experiment(directory)[0].variants[1].folder).glob("server-*.log")
    ):
        with log.open(encoding="utf-8", errors="replace") as lines:
            for _, prefix, rest in (line.partition(messages.PREFIX) for line in lines):
                if prefix:
                    yield prefix + rest.rstrip()


def _not_applied(tuned: VariantResult, said: Sequence[str]) -> str | None:
    bad = (messages.REFUSED, messages.NOT_FOLLOWED, messages.UNUSED)
    if line := next((line for line in said if line.startswith(bad)), None):
        return line.removeprefix(messages.PREFIX).strip()
    if tuned.status in (Status.NOT_APPLIED, Status.NOT_RUN):
        return (
            "no kernel ran with the table. Either no load reached its ranges, or the server does "
            "not load the plugin, as in a container or with VLLM_PLUGINS set"
        )
    return None


def _trouble(tuned: VariantResult) -> str:
    reason = (tuned.reason or "").rstrip(".")
    return reason if tuned.status is Status.FAILED else f"is wrong, since {reason}"


def _loads(tuned: VariantResult, graphs: list[int]) -> Iterator[ServerLoad]:
    for stage in tuned.comparisons["streams"].stages:
        streams, ratio = stage.concurrency or 1, stage.metrics.get("tpot_ms")
        tokens = [*graphs, streams][bisect.bisect_left(graphs, streams)]
        label = f"{streams} stream{'s' * (streams > 1)}"
        yield ServerLoad(label, tokens, "tpot_ms", ratio, judge("tpot_ms", ratio, MARGIN))
    ratio = tuned.comparisons["prefill"].metrics.get("ttft_ms")
    yield ServerLoad("a long prefill", None, "ttft_ms", ratio, judge("ttft_ms", ratio, MARGIN))


def _kv_tokens(directory: Path) -> tuple[int, int] | None:
    """vLLM fills the GPU whatever the weights take, so more of them shows as a smaller cache."""
    manifest, trials = read_experiment(directory)
    runs = {trial.variant: trial.runs["streams"] for trial in trials if trial.runs}
    before, after = (
        reported_settings(read_run(joined(directory, runs[spec.name]))).get(Setting.KV_TOKENS, "")
        for spec in manifest.variants
    )
    return (int(before), int(after)) if before.isdecimal() and after.isdecimal() else None
