"""Checks of single options, whose errors name the option."""

import math

from stallscope.errors import InputError

MAX_TOKENS = 10_000_000
MAX_REQUESTS = 100_000_000
MAX_CHOICES = 1024
MAX_WORKERS = 256
MAX_SECONDS = 7 * 24 * 3600


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"--{option} must be {' or '.join(choices)}, not {value!r}")


def check_count(option: str, value: object, low: int, high: int) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if value is not None and not (whole and isinstance(value, int) and low <= value <= high):
        raise InputError(f"--{option} must be a whole number from {low} to {high:,}, not {value!r}")


def check_number(option: str, value: object, high: float, low: float = 1e-6) -> None:
    number = value if isinstance(value, int | float) else math.nan
    if value is not None and not low <= number <= high:
        lowest = "above 0" if low == 1e-6 else f"of at least {low:g}"
        raise InputError(
            f"--{option} must be a number {lowest} and at most {high:,}, not {value!r}"
        )


def check_name(option: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value and value.isprintable()):
        raise InputError(f"--{option} must be a printable name, not {value!r}")


def check_cluster(ray: str | None, workers: int | None) -> None:
    """For the commands whose workers are always Ray's."""
    check_name("ray", ray)
    check_count("workers", workers, 1, MAX_WORKERS)
    if workers and ray is None:
        raise InputError("--workers needs --ray, such as --ray local")
