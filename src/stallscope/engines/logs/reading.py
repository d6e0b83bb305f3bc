"""Reads a log file into `LogFacts`, in one pass."""

from pathlib import Path

from stallscope.engines.logs import llamacpp, sglang, vllm
from stallscope.engines.logs.lines import lines_of
from stallscope.engines.logs.nccl import note_nccl
from stallscope.engines.logs.responses import note_response
from stallscope.engines.logs.rules import LogFormat, Rule, has_begun
from stallscope.engines.logs.start import Line, Start
from stallscope.errors import InputError
from stallscope.run.startup import LogFacts

_FORMATS = (vllm.LOG, llamacpp.LOG, sglang.LOG)
LOGGING_ENGINES = frozenset(log_format.engine for log_format in _FORMATS)
# After this many distinctive messages of one engine, the others are no longer tried.
_MATCHES_TO_DECIDE = 5
# Import messages that no start-up follows within this time came from a spawned process.
_MAX_IMPORT_S = 600


def read_log(path: Path) -> LogFacts:
    """Raises InputError, also for a file that holds no line of a known engine."""
    readers = [_Reader(log_format) for log_format in _FORMATS]
    for text in lines_of(path):
        for reader in readers:
            reader.read(text)
            if reader.matches == _MATCHES_TO_DECIDE:
                readers = [reader]
    best = max(readers, key=lambda reader: reader.matches)
    if not best.matches:
        raise InputError(
            f"{path} has no start-up or serving line of vLLM, llama.cpp or SGLang; give the "
            "stdout and stderr of one of those, at level INFO"
        )
    return best.facts()


class _Reader:
    def __init__(self, log_format: LogFormat) -> None:
        self.matches = 0
        self._format, self._start = log_format, Start()
        self._earlier_starts = self._earlier_crashes = 0
        # What may turn out to be the beginning of another start.
        self._next: Start | None = None

    def read(self, text: str) -> None:
        if (line := self._format.split(text)) is None:
            note_nccl(self._start, text)
            note_response(self._start, text, is_message=False)
            return
        for rule in self._format.rules:
            if found := rule.message.match(line.message):
                self.matches += rule.distinctive
                start = self._start_of(rule, line)
                start.advance(line)
                rule.handle(start, found)
                return
        note_response(self._start, line.message, is_message=True)

    def _start_of(self, rule: Rule, line: Line) -> Start:
        possible, self._next = self._next, None
        if possible:
            possible.advance(line)
            possible = possible if (possible.now_s or 0) <= _MAX_IMPORT_S else None
        if rule.may_begin and has_begun(self._start):
            self._next = possible or Start()
            return self._next
        if rule.begins and rule.begins(self._start):
            self._earlier_starts += self._start.opened
            self._earlier_crashes += self._start.facts.get("crashed", False)
            self._start = possible or Start()
        return self._start

    def facts(self) -> LogFacts:
        start = self._start
        self._format.finish(start)
        start.facts["earlier_crashes"] = self._earlier_crashes
        return start.close(self._format.engine, self._earlier_starts + start.opened)
