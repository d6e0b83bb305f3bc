"""From a log file to its facts, in one pass."""

from pathlib import Path

from stallscope.engines.logs import llamacpp, sglang, vllm
from stallscope.engines.logs.dialect import Dialect
from stallscope.engines.logs.lines import lines_of
from stallscope.engines.logs.start import Start
from stallscope.engines.logs.words import note_nccl
from stallscope.errors import InputError
from stallscope.run.startup import LogFacts

_DIALECTS = (vllm.LOG, llamacpp.LOG, sglang.LOG)
LOGGING_ENGINES = frozenset(dialect.engine for dialect in _DIALECTS)
# After this many telling messages of one engine, the others are no longer tried.
_CERTAIN = 5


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
            "stdout and stderr of one of those, at level INFO, as UTF-8 text or gzip"
        )
    return best.facts()


class _Reader:
    def __init__(self, dialect: Dialect) -> None:
        self.told = 0
        self._dialect, self._start, self._earlier_starts = dialect, Start(), 0

    def read(self, text: str) -> None:
        if (line := self._dialect.split(text)) is None:
            note_nccl(self._start, text)
            return
        for rule in self._dialect.rules:
            if found := rule.message.match(line.message):
                if rule.begins and rule.begins(self._start):
                    self._earlier_starts += self._start.opened
                    self._start = Start()
                self.told += rule.telling
                self._start.advance(line)
                rule.handle(self._start, found)
                return

    def facts(self) -> LogFacts:
        self._dialect.finish(self._start)
        return self._start.close(self._dialect.engine, self._earlier_starts + self._start.opened)
