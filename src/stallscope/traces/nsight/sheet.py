"""Finds the table in the output of `ncu --csv`, among other lines."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from stallscope.errors import InputError
from stallscope.traces.limits import MAX_CSV_BYTES, MAX_EVENT_BYTES, MAX_PREAMBLE_BYTES
from stallscope.traces.nsight.metrics import METRICS
from stallscope.traces.source import Source

_HEADER = re.compile(r'(?:^|[,;\t|])[ "]*(?:kernel|function)[ _]?name[ "]*([,;\t|])', re.I)
# `--print-summary` calls the value `Average`.
_VALUES = ("metricvalue", "average")
_LAUNCH_KEYS = ("id", "processid", "blocksize", "gridsize")
_BRACKETED_UNIT = re.compile(r"(.*?)\s*\[([^]]*)\]")


@dataclass(frozen=True)
class Cell:
    """`launch` tells the launches of one `kernel` apart."""

    line: int
    launch: tuple[object, ...]
    kernel: str
    metric: str
    unit: str
    text: str


class Sheet:
    """Yields the cells of the metrics that are used, from the raw page or the details page."""

    def __init__(self, source: Source) -> None:
        self.delimiter = ""
        self.cut_short = False
        self.skipped = 0
        self.error_line = ""
        self._source = source
        self._header_line = 0
        self._columns: dict[str, int] = {}
        self._units: dict[str, str] = {}

    def __iter__(self) -> Iterator[Cell]:
        for number, line in enumerate(self._lines(), 1):
            if line.startswith("=="):
                if line.startswith(("==ERROR==", "==WARNING== No kernels")):
                    self.error_line = self.error_line or line
            elif header := _HEADER.search(line[:4096]):
                self._begin(number, line, header[1])
            elif self.delimiter:
                yield from self._cells(number, line)

    def _begin(self, number: int, line: str, delimiter: str) -> None:
        self.delimiter, self._header_line = delimiter, number
        self._columns, self._units = {}, {}
        for index, title in enumerate(self._split(line)):
            name = title.lower()
            # The graphical program exports `gpu__time_duration.sum [us]`.
            if name not in METRICS and (found := _BRACKETED_UNIT.match(name)):
                name, self._units[found[1]] = found[1], found[2]
            if name in METRICS or "__" not in name:
                self._columns[name if name in METRICS else re.sub(r"[\W_]", "", name)] = index

    def _cells(self, number: int, line: str) -> list[Cell]:
        cells = self._split(line)
        row = {name: cells[index] for name, index in self._columns.items() if index < len(cells)}
        kernel = row.get("kernelname") or row.get("functionname")
        whole = all(name in row for name in self._columns if name in METRICS or name in _VALUES)
        if not line.endswith("\n") and (line.count('"') % 2 or not whole):
            self.cut_short = True
        elif not whole:
            self.skipped += bool(kernel and row.get("id", "").isdigit())
        elif kernel:
            return self._of_kernel(number, kernel, row)
        elif not any(self._units.get(metric) for metric in METRICS):
            self._units = row
        return []

    def _of_kernel(self, number: int, kernel: str, row: dict[str, str]) -> list[Cell]:
        if "metricname" not in row:
            return [
                Cell(number, (number,), kernel, metric, self._units.get(metric, ""), text)
                for metric, text in row.items()
                if metric in METRICS
            ]
        launch = (self._header_line, *(row.get(key) for key in _LAUNCH_KEYS))
        metric, unit = row["metricname"].lower(), row.get("metricunit", "")
        texts = [row[title] for title in _VALUES if title in row and metric in METRICS]
        return [Cell(number, launch, kernel, metric, unit, text) for text in texts]

    def _split(self, line: str) -> list[str]:
        # Line by line, so that a lone quote in the program's output cannot swallow the table.
        try:
            cells = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        except csv.Error:
            return []
        return [cell.strip() for cell in cells]

    def _lines(self) -> Iterator[str]:
        text, read_chars = io.TextIOWrapper(self._source.stream, "utf-8"), 0
        while line := text.readline(MAX_EVENT_BYTES + 1):
            read_chars += len(line)
            if not self.delimiter and read_chars >= MAX_PREAMBLE_BYTES:
                return
            if read_chars > MAX_CSV_BYTES or len(line) > MAX_EVENT_BYTES:
                raise InputError(
                    f"{self._source.path} is over the limit of {MAX_CSV_BYTES // 2**20} MiB, or of "
                    f"{MAX_EVENT_BYTES // 2**20} MiB a line; profile fewer launches with `ncu -c`"
                )
            # Spaces after the last line end are no truncated row.
            yield line if line.strip() else "\n"
