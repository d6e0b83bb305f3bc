"""The arrival times of a dataset's requests. Their unit is inferred from all rows, or asked for."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from stallscope.errors import InputError
from stallscope.load.datasets import columns
from stallscope.load.datasets.numbers import ambiguous, read_time
from stallscope.run.quantities import NS_PER_UNIT
from stallscope.units import counted

_UNITS_S = {unit: ns / 1e9 for unit, ns in NS_PER_UNIT.items()}
# Unix times from 1998 to 2096. A clock that counts from its boot stays below them in its own unit,
# so mistaking one plays a trace too slowly, never too fast.
_UNIX_S = (9e8, 4e9)
# Fractional mean gaps in this range are seconds: as milliseconds they would be over 200 a second.
_GAPS_IN_SECONDS = (0.005, 5.0)
_MIN_FRACTIONAL_GAP_MS = 20.0
# Whole numbers further apart than this are more likely a trace that was converted to milliseconds.
_MAX_WHOLE_GAP_S = 30.0
_RANK = {name: rank for rank, name in enumerate(columns.TIME)}
_ASK = "give --time-unit s, ms, us or ns, or --time-unit none to send the rows without their times"


class Times:
    """Reads each row's time as it is written. `unit` is that of `--time-unit`.

    `notation` is the decimal mark or date format for a value that fits several.
    """

    def __init__(self, unit: str | None, notation: str) -> None:
        self._unit, self._notation = unit, notation
        # The notations that some row proves, and one row's text that fits several.
        self._proved: set[str] = set()
        self._ambiguous = ""
        self._differences: set[int] = set()
        self._name = ""
        self._first_columns: frozenset[str] = frozenset()
        self._dated = self._fractional = False
        self._count, self._earliest, self._latest = 0, math.inf, 0.0
        # The dates beside a time that is a number.
        self._days: set[str] = set()
        # For a file of gaps: each row's place in the order of arrival, and its gap or else NaN.
        self._places, self._gaps = array("d"), array("d")

    @property
    def used(self) -> bool:
        return self._unit != "none"

    def read(self, cells: Mapping[str, object], *, strict: bool = False) -> float | None:
        """With `strict`, as in a trace, a column that may be a time must be one."""
        if not self.used:
            return None
        for name in _time_columns(tuple(cells)):
            cell = cells[name]
            if name == "time" and "date" in cells and ":" in str(cell)[:3]:
                cell = f"{cells['date']} {cell}"
            try:
                values, dated = read_time(name, cell)
            except InputError as error:
                if strict or name == self._name or name.startswith(columns.ARRIVAL):
                    raise InputError(f"{error}; --time-unit none ignores the times") from error
                continue
            if not self._count:
                self._name, self._dated, self._first_columns = name, dated, frozenset(cells)
            elif (name, dated) != (self._name, self._dated):
                raise InputError(f"{name} is not written as the {self._name} of the first row is")
            if name == "time" and not dated and len(self._days) < 2:
                self._days.add(str(cells.get("date")))
            time = self._choose(values, cell)
            self._count += 1
            self._earliest, self._latest = min(self._earliest, time), max(self._latest, time)
            self._fractional |= not time.is_integer()
            return time
        return None

    def gap_column(self, header: tuple[str, ...]) -> str | None:
        """The column of the time since the request before, if the row has no arrival time."""
        return _gap_column(header) if self.used else None

    def read_gap(self, name: str, cells: Mapping[str, object]) -> float:
        """The row's place, which `arrivals` turns into a time. Skipped rows have gaps too."""
        gap = self.read(cells, strict=True) if name in cells else None
        # Vidur may list requests as they ended, and numbers them as they came.
        number = str(cells.get(columns.REQUEST_ID, "")).removesuffix(".0")
        self._places.append(int(number[:15]) if number.isdecimal() else len(self._places))
        self._gaps.append(math.nan if gap is None else gap)
        return self._places[-1]

    def arrivals_s(self, read: Sequence[float]) -> list[float]:
        """Call it after the last row, with values of `read` or `read_gap`."""
        if not self._places:
            unit_s = self._unit_s(self._latest - self._earliest, self._count - 1)
            return [time * unit_s for time in read]
        places, order = np.unique(self._places, return_index=True)
        gaps = np.asarray(self._gaps)[order]
        gaps[0] = 0
        if len(places) < len(self._places) or np.isnan(gaps).any():
            raise InputError(
                "the gaps between arrivals do not add up to times: a row other than the first has "
                "none, or a request id is there twice; --time-unit none ignores the times"
            )
        times_s = gaps.cumsum() * self._unit_s(gaps.sum(), len(gaps) - 1)
        return list(map(float, times_s[np.searchsorted(places, read)]))

    def notes(self, times_s: Sequence[float]) -> Iterator[str]:
        """A clock's times that were rounded turn even traffic into bursts."""
        of_clock = self._dated or _unix_unit(self._latest)
        if of_clock and all(time_s.is_integer() for time_s in times_s):
            distinct = set(map(int, times_s))
            if len(distinct) <= 0.75 * len(times_s):
                step = "minutes" if math.gcd(*distinct) % 60 == 0 else "seconds"
                yield (
                    f"{self._name} has only whole {step}, so requests leave in bursts; export "
                    "finer times, or give --rate"
                )

    def _choose(self, values: dict[str, float], cell: object) -> float:
        first, *others = values.values()
        if not others:
            self._proved.update(values)
        elif first != others[0] and "," not in self._ambiguous:
            self._ambiguous = str(cell)
        if self._dated and len(self._differences) < 2:
            self._differences.add(round(first - (others or [first])[0]))
        return values.get(self._notation, first)

    def notation(self) -> str | None:
        """Call it after the last row. None if the choice of notation changes no interval."""
        if not self._ambiguous or len(self._differences) == 1:
            return None
        if len(proved := self._proved - {""}) == 1:
            return proved.pop()
        if self._dated:
            raise InputError(
                f"{self._name} {self._ambiguous!r} may have the day or the month first; save the "
                "times like 2024-05-31 14:00:00, or give --time-unit none to ignore them"
            )
        if proved or "," in self._ambiguous:
            raise ambiguous(self._name, self._ambiguous)
        return "."

    def _unit_s(self, span: float, gaps: int) -> float:
        if self._dated or not self._count:
            return 1.0
        if len(self._days) > 1 and not _unix_unit(self._earliest):
            raise InputError(
                "time counts from an unknown start on each date; keep the rows of one date, or "
                "give --time-unit none to ignore the times"
            )
        gap = span / max(gaps, 1)
        if unit := self._unit or self._named() or self._unix() or self._relative(gap):
            return _UNITS_S[unit]
        raise InputError(
            f"the unit of {self._name} is not known, which runs from {self._earliest:.15g} to "
            f"{self._latest:.15g} in {counted(self._count, 'row')}; {_ASK}"
        )

    def _named(self) -> str:
        named, unix = columns.TIME[self._name], _unix_unit(self._earliest)
        if named in ("s", "ms") and unix not in ("", named):
            raise InputError(f"{self._name} seems to hold Unix times in {unix}; {_ASK}")
        return named

    def _unix(self) -> str:
        if (unit := _unix_unit(self._latest)) and unit != _unix_unit(self._earliest):
            raise InputError(
                f"{self._name} has a Unix time, {self._latest:.15g}, but also "
                f"{self._earliest:.15g}; write all rows alike, or {_ASK}"
            )
        return unit

    def _relative(self, gap: float) -> str:
        others = self._first_columns
        hashed = not others.isdisjoint(columns.BLOCKS)
        if not gap or "request_tokens" in others:  # BurstGPT
            return "s"
        # Bailian otherwise looks like Mooncake.
        if others & columns.VIDUR or "parent_chat_id" in others or others >= {"chat_id", "turn"}:
            return "s" if self._fractional or gap <= _MAX_WHOLE_GAP_S else ""
        if self._name == "timestamp" and (hashed or "input_length" in others):
            # Mooncake's are whole milliseconds, but other traces borrow its names.
            if self._fractional:
                return "ms" if gap >= _MIN_FRACTIONAL_GAP_MS else ""
            return "ms" if hashed or gap >= _GAPS_IN_SECONDS[1] else ""
        return "s" if self._fractional and _GAPS_IN_SECONDS[0] <= gap < _GAPS_IN_SECONDS[1] else ""


def _unix_unit(time: float) -> str:
    low, high = _UNIX_S
    return next((unit for unit, unit_s in _UNITS_S.items() if low <= time * unit_s < high), "")


@lru_cache(maxsize=256)
def _gap_column(header: tuple[str, ...]) -> str | None:
    names = _time_columns(tuple(map(columns.plain_name, header)))
    return names[0] if names and names[0].startswith(columns.GAP) else None


@lru_cache(maxsize=256)
def _time_columns(names: tuple[str, ...]) -> list[str]:
    """In the order of preference."""
    return sorted(filter(_RANK.__contains__, names), key=_RANK.__getitem__)
