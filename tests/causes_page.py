"""Prints docs/causes.md from the causes' own modules. `make docs` runs it."""

import textwrap

from stallscope.causes.base.registry import CAUSES
from stallscope.timeline import assumptions

INTRODUCTION = """\
# Causes

<!-- Generated from src/stallscope/causes by `make docs`. -->

[Method](method.md#findings) says when a cause is a finding. "Needs" is the least that it can be
found with. A load is what `diagnose` sends; `watch` finds every cause that needs only
`/metrics`, the host or the probe. `unexplained` is no cause: it is time that no recorded signal
accounts for, and `stallscope doctor` shows how to see more.

| Cause | Needs | Tested on |
|---|---|---|"""
ASSUMED = """\
## Assumed constants

A finding that rests on one of these has the `gain_source` `assumed`, and lists it.

| Assumption | Origin |
|---|---|"""


def page():
    rows = [f"| [`{c.id}`](#{c.id}) | {c.needs} | {c.tested_on} |" for c in CAUSES.values()]
    sections = [
        f"## {cause.id}\n\n{textwrap.dedent(cause.doc).strip()}" for cause in CAUSES.values()
    ]
    constants = [
        one for one in vars(assumptions).values() if isinstance(one, assumptions.Assumption)
    ]
    assumed = [f"| {one.statement} | {one.origin} |" for one in constants]
    blocks = "\n".join([INTRODUCTION, *rows]), *sections, "\n".join([ASSUMED, *assumed])
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(page(), end="")
