"""Starts commands and measures them, no more often than the noise demands.

Each start is a run in its command's folder, so that a search that is begun again finds it there.
"""

import hashlib
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean

from stallscope.comparison.intervals import Estimate, contrast
from stallscope.comparison.metrics import METRICS
from stallscope.comparison.samples import RunSample, sample_run
from stallscope.comparison.stages import matching_stages
from stallscope.engines.address import Address
from stallscope.errors import InputError, ServerError
from stallscope.experiments.commands import without_secrets
from stallscope.experiments.edits import Command
from stallscope.load.options import Load
from stallscope.run.documents import replace_file
from stallscope.run.experiment import Answer
from stallscope.run.manifest import Ending, Manifest
from stallscope.run.reader import read_run
from stallscope.run.stored import command_of, read_document, read_manifest
from stallscope.workflows.experiment.trial import ask
from stallscope.workflows.instruments import Access
from stallscope.workflows.pages import run_name
from stallscope.workflows.recording import record

_MOST_STARTS = 4

_ERROR_FILE, _ANSWERS_FILE = "error.txt", "answers.json"


@dataclass
class Starts:
    """Those of one command. `label` says how it differs from the good one."""

    command: Command
    label: tuple[str, ...]
    runs: list[RunSample] = field(default_factory=list)
    error: str | None = None
    answers: tuple[Answer, ...] = ()

    @property
    def count(self) -> int:
        return len(self.runs) + bool(self.error)


@dataclass
class Starter:
    address: Address
    load: Load
    metric: str
    ready_timeout_s: float | None
    directory: Path
    announce: Callable[[str], None]
    known: dict[str, Starts] = field(default_factory=dict)

    def of(self, command: Command, label: Sequence[str]) -> Starts:
        """With one start at least."""
        starts = self.known.setdefault(_folder_of(command), Starts(command, tuple(label)))
        if not starts.count:
            self.again(starts)
        return starts

    def again(self, starts: Starts) -> None:
        folder = self.directory / _folder_of(starts.command)
        path, error_file = folder / str(len(starts.runs) + 1), folder / _ERROR_FILE
        if not _is_whole(path) and not error_file.exists():
            number = sum(one.count for one in self.known.values()) + 1
            self.announce(f"Start {number}: {', '.join(starts.label) or 'the good command'}")
            shutil.rmtree(path, ignore_errors=True)
            try:
                self._record(starts.command, path)
            except ServerError as error:
                shutil.rmtree(path, ignore_errors=True)
                folder.mkdir(exist_ok=True)
                error_file.write_text(str(error))
        if _is_whole(path):
            starts.runs.append(sample_run(read_run(path), run_name(path)))
            if (file := folder / _ANSWERS_FILE).exists():
                starts.answers = read_document(file, tuple[Answer, ...], "remove it")
        else:
            starts.error = error_file.read_text()

    def forget_error(self, starts: Starts) -> None:
        """So that it is tried again once its reason is mended."""
        (self.directory / _folder_of(starts.command) / _ERROR_FILE).unlink(missing_ok=True)

    def settle(
        self, every: Sequence[Starts], weights: Sequence[float], confidence: float
    ) -> Estimate:
        """Starts them again, those with the fewest first, until the contrast's sign is clear."""
        while True:
            found = self.estimate(every, weights, confidence)
            due = [one for one in every if one.count < _MOST_STARTS and not one.error]
            if not due or (found.low or 0) > 0 or (found.high or 0) < 0:
                return found
            heavier = {id(one): abs(weight) for one, weight in zip(every, weights, strict=True)}
            self.again(min(due, key=lambda one: (one.count, -heavier[id(one)])))

    def estimate(
        self, every: Sequence[Starts], weights: Sequence[float], confidence: float
    ) -> Estimate:
        """Of the logarithm of the slowness, over the loads."""
        metric = METRICS[self.metric]
        signed = [-weight if metric.more_is_better else weight for weight in weights]
        stages = matching_stages([one.runs for one in every])
        each = [one for groups in stages if (one := contrast(groups, signed, metric, confidence))]
        if not each:
            raise InputError(f"this load gives no {self.metric}; choose another --metric")
        columns = ([getattr(one, name) for one in each] for name in ("value", "low", "high"))
        return Estimate(*map(fmean, columns))

    def figure(self, starts: Starts) -> float:
        values = (METRICS[self.metric].value(s.served) for run in starts.runs for s in run.stages)
        return geometric_mean(value for value in values if value > 0)

    def _record(self, command: Command, path: Path) -> None:
        # Only the two ends are explained, and trials take up to 20 s.
        trials = sum(one.count for one in self.known.values()) < 2
        access = Access(launch=command, ready_timeout_s=self.ready_timeout_s, trials=trials)

        def note_answers() -> None:
            if not (file := path.with_name(_ANSWERS_FILE)).exists():
                replace_file(file, ask(self.address, self.load))

        recording = record(
            self.address, self.load, access, out=path, progress=None, afterwards=note_answers
        )
        if recording.write_error:
            raise InputError(f"cannot write to {path}: {recording.write_error}")
        if recording.failure:
            # Without the server's own words, which may quote a prompt: this is stored.
            raise ServerError("its requests fail; `diagnose` with that command shows how")
        if not _is_whole(path):
            raise ServerError("it did not last through the load")


def _folder_of(command: Sequence[str]) -> str:
    """The same for any order of the flags."""
    words = without_secrets(command)
    pairs = zip(words, (*words[1:], ""), strict=True)
    own = [(a, b * (a.startswith("-") and not re.match(r"--?[A-Za-z]", b))) for a, b in pairs]
    return hashlib.sha256(repr(sorted(own)).encode()).hexdigest()[:12]


def _is_whole(path: Path) -> bool:
    return bool(command_of(path)) and read_manifest(path, Manifest).ending is Ending.COMPLETE
