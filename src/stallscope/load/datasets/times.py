"""The arrival times of a dataset's requests. Their unit is inferred from all rows, or asked for."""

import math
from collections.abc import Mapping
from functools import lru_cache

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

    def read(self, cells: Mapping[str, object]) -> float | None:
        if self._unit == "none":
            return None
        for name in _time_columns(tuple(cells)):
            try:
                values, dated = read_time(name, cells[name])
            except InputError as error:
                if name == self._name or name.startswith(columns.ARRIVAL):
                    raise InputError(f"{error}; --time-unit none ignores the times") from error
                continue
            if not self._count:
                self._name, self._dated, self._first_columns = name, dated, frozenset(cells)
            elif (name, dated) != (self._name, self._dated):
                raise InputError(f"{name} is not written as the {self._name} of the first row is")
            time = self._choose(values, cells[name])
            self._count += 1
            self._earliest, self._latest = min(self._earliest, time), max(self._latest, time)
            self._fractional |= not time.is_integer()
            return time
        return None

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

    def unit_s(self) -> float:
        """Call it after the last row."""
        if self._dated or not self._count:
            return 1.0
        if unit := self._unit or self._named() or self._unix() or self._relative():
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

    def _relative(self) -> str:
        others, gap = self._first_columns, (self._latest - self._earliest) / max(self._count - 1, 1)
        # BurstGPT, Vidur, and Bailian, which otherwise looks like Mooncake.
        if not gap or others & {"request_tokens", "num_prefill_tokens", "parent_chat_id"}:
            return "s"
        if self._name == "timestamp" and others & {"input_length", columns.BLOCKS}:
            # Mooncake's are whole milliseconds, but other traces borrow its names.
            if self._fractional:
                return "ms" if gap >= _MIN_FRACTIONAL_GAP_MS else ""
            return "ms" if columns.BLOCKS in others or gap >= _GAPS_IN_SECONDS[1] else ""
        return "s" if self._fractional and _GAPS_IN_SECONDS[0] <= gap < _GAPS_IN_SECONDS[1] else ""


def _unix_unit(time: float) -> str:
    low, high = _UNIX_S
    return next((unit for unit, unit_s in _UNITS_S.items() if low <= time * unit_s < high), "")


@lru_cache(maxsize=256)
def _time_columns(names: tuple[str, ...]) -> list[str]:
    """In the order of preference."""
    return sorted(filter(_RANK.__contains__, names), key=_RANK.__getitem__)
