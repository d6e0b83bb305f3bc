"""Whether each extra's packages are installed, as the installation's own metadata lists them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata

from stallscope.extras import install_command
from stallscope.run.checkup import Check, Level

_PURPOSES = {
    "deep": "--deep",
    "lab": "demo and lab",
    "hub": "models by their name on the hub",
    "ray": "--ray",
    "tokenizer": "--tokenizer",
}
_REQUIREMENT = re.compile(r"([\w.-]+)[^;]*?(?:>=([\d.]+))?[^;>]*;.*extra == .([\w-]+)")


def checks() -> Iterator[Check]:
    lacking: dict[str, list[str]] = defaultdict(list)
    for line in metadata.requires("stallscope") or ():
        if (match := _REQUIREMENT.match(line)) and match[3] != "dev":
            lacking[match[3]] += _problems(match[1], match[2] or "")
    for extra, problems in lacking.items():
        purpose = f"for {_PURPOSES[extra]}" if extra in _PURPOSES else "an extra"
        if problems:
            detail = f"{purpose}; {', '.join(problems)}"
            yield Check(Level.EXTRAS, extra, False, detail, install_command(extra))
        else:
            yield Check(Level.EXTRAS, extra, True, purpose)


def _problems(package: str, least: str) -> Iterator[str]:
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        yield f"{package} is missing"
    else:
        if _numbers(version) < _numbers(least):
            yield f"{package} {version} is older than {least}"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
