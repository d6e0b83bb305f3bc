"""Reads a server's lines into a `Log`, in one pass."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stallscope.engines.logs import llamacpp, ollama, sglang, vllm
from stallscope.engines.logs.deployment import deployment_of
from stallscope.engines.logs.lines import lines_of
from stallscope.engines.logs.nccl import note_nccl
from stallscope.engines.logs.responses import note_response
from stallscope.engines.logs.rules import (
    PREFIX_CHARS,
    TIME_OF_DAY,
    LogFormat,
    Rule,
    has_begun,
    pattern,
    seconds_of_day,
)
from stallscope.engines.logs.start import Line, Start
from stallscope.engines.logs.stated import stated_in
from stallscope.errors import InputError
from stallscope.run.served import Log
from stallscope.run.startup import LogFacts

# A line with the head of one of the first two is no other's, though it may quote one.
_FORMATS = (vllm.LOG, sglang.LOG, ollama.LOG, llamacpp.LOG)
# Those that load their model as they start.
LOGGING_ENGINES = frozenset(log_format.engine for log_format in _FORMATS if not log_format.holds)
NO_KNOWN_LINE = "no start-up or serving line of vLLM, SGLang, llama.cpp or Ollama"
# After this many distinctive messages of one engine, the others are no longer tried.
_MATCHES_TO_DECIDE = 200
# Import messages that no start-up follows within this time came from a spawned process.
_MAX_IMPORT_S = 600
_MAX_MODELS = 16
_TIME, _DATE = pattern(TIME_OF_DAY), re.compile(r"(\d\d)[-/](\d\d)[T -]{1,3}\d\d:\d\d:")


@dataclass(frozen=True)
class Stretch:
    """One server's lines in a file. `span_s` is when its first and its last was written."""

    log: Log
    span_s: tuple[float, float] | None


def read_log(path: Path) -> LogFacts:
    """Raises InputError, also for a file that holds no line of a known engine."""
    source = Source()
    for text in lines_of(path):
        source.read(text)
    if not (found := source.close(())):
        raise InputError(
            f"{path} has {NO_KNOWN_LINE}; give the stdout and stderr of one of those, at level INFO"
        )
    return found[0].log.facts


class Source:
    """The lines that came under one name. A paste may have those of several engines."""

    def __init__(self, name: str = "") -> None:
        self._name, self._decided = name, False
        self._readers = [_Reader(log_format) for log_format in _FORMATS]

    def read(self, text: str) -> bool:
        """Whether it is a line of an engine."""
        known = False
        for reader in self._readers:
            if line := reader.format.split(text):
                reader.read(line, text)
                known = True
                if reader.matches == _MATCHES_TO_DECIDE and not self._decided:
                    self._readers, self._decided = self._present(), True
                if not reader.format.holds:
                    break
        for reader in () if known else self._readers:
            known |= reader.read_headless(text)
        return known

    def close(self, files: tuple[str, ...]) -> list[Stretch]:
        """The engine with the most lines comes first."""
        return [reader.close(files, self._name) for reader in self._present()]

    def _present(self) -> list["_Reader"]:
        """An engine's libraries log in other formats too, but report no requests in them."""
        found = [reader for reader in self._readers if reader.matches]
        held = {reader.format.holds for reader in found}
        found = sorted((r for r in found if r.format.engine not in held), key=lambda r: -r.matches)
        return [reader for reader in found if reader is found[0] or reader.has_series]


class _Reader:
    def __init__(self, log_format: LogFormat) -> None:
        self.format, self.matches = log_format, 0
        self._machine: dict[str, Any] = {}
        self._start = Start(machine=self._machine)
        self._earlier_starts = self._earlier_crashes = 0
        # What may turn out to be the beginning of another start.
        self._next: Start | None = None
        # For each model, the start that stands for it.
        self._served: dict[object, Start] = {}
        self._stamped: list[tuple[Line, str]] = []

    @property
    def has_series(self) -> bool:
        return any(s.tally.has_series for s in (self._start, *self._served.values()))

    def read(self, line: Line, text: str) -> None:
        for rule in self.format.rules:
            if found := rule.message.match(line.message):
                self.matches += rule.distinctive
                start = self._start_of(rule, line) if rule.timed else self._start
                if rule.timed:
                    start.advance(line)
                    if line.stamp_s is not None:
                        self._stamped[1:] = [(line, text)]
                rule.handle(start, found)
                return
        note_response(self._start, line.message, is_message=True)

    def read_headless(self, text: str) -> bool:
        headless = self.format.headless
        if headless and (found := headless.search(text, 0, PREFIX_CHARS)):
            stamp = _TIME.search(text, 0, found.start())
            self.read(Line(text[found.start() :], seconds_of_day(stamp) if stamp else None), text)
            return True
        note_nccl(self._start, text)
        note_response(self._start, text, is_message=False)
        return False

    def _start_of(self, rule: Rule, line: Line) -> Start:
        possible, self._next = self._next, None
        if possible:
            possible.advance(line)
            possible = possible if (possible.now_s or 0) <= _MAX_IMPORT_S else None
        if rule.may_begin and has_begun(self._start):
            self._next = possible or Start(machine=self._machine)
            return self._next
        if rule.begins and rule.begins(self._start):
            ended = self._end()
            self._earlier_starts += ended.opened
            self._earlier_crashes += ended.facts.get("crashed", False)
            self._start = possible or Start(machine=self._machine)
            if self.format.holds:
                self._start.tally.statuses = ended.tally.statuses.copy()
        return self._start

    def _end(self) -> Start:
        """A start that served nothing replaces the one before it only if its settings differ.

        A server that loads models on request may have several, which their layers tell apart.
        """
        self.format.finish(start := self._start)
        model = start.noted.get("layers", (0, 0))[1] if self.format.holds else None
        before = self._served.get(model)
        if start.tally.has_series or not before or before.settings != start.settings:
            self._served[model] = start
        if len(self._served) > _MAX_MODELS:
            del self._served[min(self._served, key=lambda key: _served_s(self._served[key]))]
        return start

    def close(self, files: tuple[str, ...], source: str) -> Stretch:
        last, engine = self._end(), self.format.engine
        last.facts["earlier_crashes"] = self._earlier_crashes
        served = max(reversed(self._served.values()), key=_served_s)
        if self.format.holds:
            served.tally.statuses, last = last.tally.statuses, served
        log = Log(
            files=files,
            source=source,
            facts=last.close(engine, self._earlier_starts + self._start.opened),
            stated=stated_in(served, engine),
            deployment=deployment_of(served),
            reports=served.tally.report_series(),
            requests=served.tally.requests(),
        )
        times_s = [_written_s(*one) for one in self._stamped]
        return Stretch(log, (times_s[0], times_s[-1]) if times_s else None)


def _served_s(start: Start) -> float:
    requests = start.tally.requests()
    return requests.weight * sum(r.prefill_s + r.decode_s + r.running_s for r in requests.rows)


def _written_s(line: Line, text: str) -> float:
    """Good for order, and for gaps within a month."""
    date = None if line.since_launch else _DATE.search(text, 0, PREFIX_CHARS)
    return (line.stamp_s or 0) + (86400 * (31 * int(date[1]) + int(date[2])) if date else 0)
