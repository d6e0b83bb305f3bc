"""Every measurement of a search, written as it is made, so that the search can go on later."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from stallscope.errors import InputError
from stallscope.run.tuning import Config, DenseTiming, LayerTiming, Record, Screening, Size
from stallscope.tuning.configs import Key, key_of

JOURNAL_FILE = "measurements.jsonl"

# By tokens, and by configuration.
Timings = dict[int, dict[Key, LayerTiming]]

_MAX_BYTES = 256 * 2**20


class Journal:
    def __init__(self, run: Path) -> None:
        self.sizes: dict[int, Size] = {}
        self.screenings: dict[tuple[int, str], dict[Key, Screening]] = {}
        self.layer_timings: Timings = {}
        self.dense: dict[str, Timings] = {}
        self._file = file = run / JOURNAL_FILE
        for record in _records(file) if file.is_file() else ():
            self._keep(record)

    def add(self, record: Record) -> None:
        self._keep(record)
        # The line before may have been cut.
        with self._file.open("ab") as stream:
            stream.write(b"\n" + msgspec.json.encode(record))

    def screened(self, tokens: int, part: str) -> dict[Key, Screening]:
        return self.screenings.get((tokens, part), {})

    def ranked(self, tokens: int, part: str) -> list[tuple[float, Config]]:
        # A copy, since another GPU's thread may add one.
        screened = list(self.screened(tokens, part).values())
        timed = ((one.us, one.config) for one in screened if one.us)
        return sorted(timed, key=lambda pair: pair[0])

    def faults(self) -> Iterator[Screening | LayerTiming]:
        yield from (one for cell in self.screenings.values() for one in cell.values() if one.fault)
        for timings in (self.layer_timings, *self.dense.values()):
            yield from (one for size in timings.values() for one in size.values() if one.fault)

    def _keep(self, record: Record) -> None:
        match record:
            case Size():
                self.sizes[record.tokens] = record
            case Screening():
                cell = self.screenings.setdefault((record.tokens, record.part), {})
                cell[key_of(record.config)] = record
            case DenseTiming():
                own = self.dense.setdefault(record.matrix, {})
                own.setdefault(record.tokens, {})[key_of(record.config)] = record
            case LayerTiming():
                self.layer_timings.setdefault(record.tokens, {})[key_of(record.config)] = record


def _records(file: Path) -> Iterator[Record]:
    if file.stat().st_size > _MAX_BYTES:
        raise InputError(f"{file} is over the limit of {_MAX_BYTES // 2**20} MiB")
    decoder = msgspec.json.Decoder(Record)
    with file.open("rb") as stream:
        for line in stream:
            with suppress(ValueError, RecursionError):
                yield decoder.decode(line)
