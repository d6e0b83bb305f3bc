"""A length in tokens, or a distribution of lengths."""

import math
import random
import re
from dataclasses import dataclass

from stallscope.errors import InputError
from stallscope.load.checks import MAX_TOKENS

_NUMBER = r"\s*(\d{1,9})\s*"
_FORMS = {
    "fixed": re.compile(_NUMBER),
    "uniform": re.compile(rf"{_NUMBER}-{_NUMBER}"),
    "normal": re.compile(rf"normal:{_NUMBER},{_NUMBER}"),
    "lognormal": re.compile(rf"lognormal:{_NUMBER},{_NUMBER}"),
}


@dataclass(frozen=True)
class Lengths:
    """`first` and `second` are the bounds of a range, or a mean and a standard deviation."""

    form: str
    first: int
    second: int = 0

    @property
    def mean(self) -> float:
        return (self.first + self.second) / 2 if self.form == "uniform" else self.first

    def draw(self, draws: random.Random) -> int:
        if self.form == "fixed":
            return self.first
        if self.form == "uniform":
            return draws.randint(self.first, self.second)
        if self.form == "normal":
            length = draws.gauss(self.first, self.second)
        else:
            variance = math.log1p((self.second / self.first) ** 2)
            length = draws.lognormvariate(math.log(self.first) - variance / 2, variance**0.5)
        return min(max(round(length), 1), MAX_TOKENS)


def parse_lengths(option: str, given: object) -> Lengths:
    for form, pattern in _FORMS.items():
        if match := pattern.fullmatch(str(given).strip().lower()):
            lengths = Lengths(form, *map(int, match.groups()))
            ordered = form != "uniform" or lengths.first <= lengths.second
            if ordered and lengths.first >= 1 and max(lengths.first, lengths.second) <= MAX_TOKENS:
                return lengths
    raise InputError(
        f"--{option} must be N, LOW-HIGH, normal:MEAN,SD or lognormal:MEAN,SD, in whole numbers "
        f"from 1 to {MAX_TOKENS:,}, not {given!r}"
    )
