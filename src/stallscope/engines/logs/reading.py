"""From a log file to its facts, in one pass."""

from pathlib import Path

from stallscope.engines.logs import llamacpp, sglang, vllm
from stallscope.engines.logs.dialect import Dialect, Rule, is_under_way
from stallscope.engines.logs.lines import lines_of
from stallscope.engines.logs.responses import note_response
from stallscope.engines.logs.start import Line, Start
from stallscope.engines.logs.words import note_nccl
from stallscope.errors import InputError
from stallscope.run.startup import LogFacts

_DIALECTS = (vllm.LOG, llamacpp.LOG, sglang.LOG)
LOGGING_ENGINES = frozenset(dialect.engine for dialect in _DIALECTS)
# After this many telling messages of one engine, the others are no longer tried.
_CERTAIN = 5
# Imports that no start's first message follows within this time were a spawned process's.
_MOST_IMPORT_S = 600


def read_log(path: Path) -> LogFacts:
    """Raises InputError, also for a file that holds no line of a known engine."""
    readers = [_Reader(dialect) for dialect in _DIALECTS]
    for text in lines_of(path):
        for reader in readers:
            reader.read(text)
            if reader.told == _CERTAIN:
                readers = [reader]
    best = max(readers, key=lambda reader: reader.told)
    if not best.told:
        raise InputError(
            f"{path} has no start-up or serving line of vLLM, llama.cpp or SGLang; give the "
            "stdout and stderr of one of those, at level INFO"
        )
    return best.facts()


class _Reader:
    def __init__(self, dialect: Dialect) -> None:
        self.told = 0
        self._dialect, self._start = dialect, Start()
        self._earlier_starts = self._earlier_crashes = 0
        # What may turn out to be the beginning of another start.
        self._next: Start | None = None

    def read(self, text: str) -> None:
        if (line := self._dialect.split(text)) is None:
            note_nccl(self._start, text)
            note_response(self._start, text, is_message=False)
            return
        for rule in self._dialect.rules:
            if found := rule.message.match(line.message):
                self.told += rule.telling
                start = self._start_of(rule, line)
                start.advance(line)
                rule.handle(start, found)
                return
        note_response(self._start, line.message, is_message=True)

    def _start_of(self, rule: Rule, line: Line) -> Start:
        possible, self._next = self._next, None
        if possible:
            possible.advance(line)
            possible = possible if (possible.now_s or 0) <= _MOST_IMPORT_S else None
        if rule.may_begin and is_under_way(self._start):
            self._next = possible or Start()
            return self._next
        if rule.begins and rule.begins(self._start):
            self._earlier_starts += self._start.opened
            self._earlier_crashes += self._start.facts.get("crashed", False)
            self._start = possible or Start()
        return self._start

    def facts(self) -> LogFacts:
        start = self._start
        self._dialect.finish(start)
        start.facts["earlier_crashes"] = self._earlier_crashes
        return start.close(self._dialect.engine, self._earlier_starts + start.opened)
