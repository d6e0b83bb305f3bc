"""A checkup as text."""

from itertools import groupby

from rich.console import Console
from rich.text import Text

from stallscope.report.plain import printable
from stallscope.run.checkup import Checkup, Level

_TITLES = {
    Level.URL: "From the URL",
    Level.HOST: "On the same host",
    Level.GPU: "On the GPU",
    Level.LAUNCHED: "In a server started for it",
    Level.DEEP: "With --deep",
    Level.EXTRAS: "Extras",
}
_MARKS = {True: ("yes", "green"), False: ("no ", "red"), None: ("?  ", "dim")}


def show_checkup(checkup: Checkup, console: Console) -> None:
    """Lines are not wrapped, so that a command can be pasted."""
    width = max(len(check.name) for check in checkup.checks)
    for level, checks in groupby(checkup.checks, lambda check: check.level):
        console.print(Text(_TITLES[level], style="bold"))
        for check in checks:
            said = printable(f"  {check.name:<{width}}  {check.detail}")
            line = Text.assemble("  ", _MARKS[check.available], said)
            if check.unlock:
                line.append(f"\n         -> {printable(check.unlock)}", style="cyan")
            console.print(line, soft_wrap=True)
