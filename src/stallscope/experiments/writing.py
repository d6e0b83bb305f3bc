"""Turns a remedy into a plan, and a plan into a file that `experiment` reads."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from stallscope.diagnosis.findings import Remedy
from stallscope.experiments.commands import describe, shell_line, without_secrets
from stallscope.experiments.plan import Level, Plan
from stallscope.load.options import Load
from stallscope.load.toml import plain_keys
from stallscope.run.experiment import Change
from stallscope.run.private import open_private

# Besides the disk's errors: a value that TOML cannot hold.
UNWRITABLE = (OSError, TypeError, UnicodeError)


def levels_of(remedy: Remedy) -> list[Level]:
    return [Level(remedy.cause, describe(change), change) for change in remedy.changes]


def write_plan(plan: Plan, file: Path, secrets: Collection[str] = ()) -> None:
    """Only its owner can read the file, since it may hold a command line.

    Each factor must be a `Change` of flags or variables.
    """
    url, metrics, *command = without_secrets(plan.command, secrets, (plan.url, plan.metrics or ""))
    server = {
        "url": url,
        "command": command,
        "metrics": metrics,
        "ready_timeout": plan.ready_timeout_s,
        "start_seconds": plan.start_s and round(plan.start_s + 0.5),
        "load_seconds": plan.load_s and round(plan.load_s + 0.5),
    }
    document = {
        "hypothesis": plan.hypothesis,
        "predicted_speedup": round(plan.predicted_speedup, 2),
        "metric": plan.criterion.metric,
        "repeats": plan.repeats,
        "server": {key: value for key, value in server.items() if value},
        "workloads": {name: _options(load) for name, load in plan.workloads.items()},
        "factors": {
            levels[0].factor: _table(levels[0].change)
            if len(levels) == 1
            else {"levels": [_table(level.change) for level in levels]}
            for levels in plan.factors
        },
    }
    text = tomli_w.dumps(document).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    with open_private(file, "wb") as stream:
        stream.write(text)


def _table(change: Change) -> dict[str, Any]:
    keys = {"flags": shell_line(change.flags), "drop": " ".join(change.drop), "env": change.env}
    keys["unset"] = " ".join(change.unset)
    return {key: value for key, value in keys.items() if value}


def _options(load: Load) -> dict[str, Any]:
    options = {
        field.name: value
        for field in dataclasses.fields(Load)
        if str(value := getattr(load, field.name)) != str(field.default)
    }
    for name in options.keys() & {"dataset", "mix", "tokenizer"}:
        if isinstance(options[name], str | os.PathLike):
            options[name] = str(Path(options[name]).absolute())
    if load.extra_body:
        options["extra_body"] = _extra_body(load.extra_body, "EXTRA_BODY")
    if isinstance(load.mix, Mapping):
        options["mix"] = {name: plain_keys(given) for name, given in load.mix.items()}
        for number, own in enumerate(options["mix"].values(), 1):
            if own.get("extra_body"):
                own["extra_body"] = _extra_body(own["extra_body"], f"EXTRA_BODY_{number}")
    return options


def _extra_body(fields: Mapping[str, Any], variable: str) -> str:
    """As JSON, since TOML has no null. Text in it may be a prompt or a key, so that is left out."""
    return f"${{{variable}}}" if _has_text(fields) else msgspec.json.encode(dict(fields)).decode()


def _has_text(value: object) -> bool:
    items = list(value.values()) if isinstance(value, Mapping) else value
    return any(map(_has_text, items)) if isinstance(items, list | tuple) else isinstance(value, str)
