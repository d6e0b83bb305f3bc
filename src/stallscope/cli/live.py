"""What a recording shows while it runs, on stderr: in place on a terminal, else as plain lines.

After its spinner it draws only when told to, on the caller's thread, which keeps off a pinned
engine's CPUs.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from stallscope.cli.consoles import open_console
from stallscope.report.plain import printable

if TYPE_CHECKING:
    from stallscope.timeline.budget import BudgetLine
    from stallscope.workflows.live_stats import PhaseTime

_Budget = Sequence["BudgetLine | PhaseTime"]
_HEADING = "Budget so far (provisional)"
_MAX_ROWS = 6
_MIN_SHARE = 0.005
_BAR_WIDTH = 20
# Lines grow rarer, so that a watch of days does not fill a log.
_FIRST_LINE_S, _MIN_GAP_S, _MAX_GAP_S = 2.0, 5.0, 300.0


@contextmanager
def live_view(first_status: str) -> Iterator["_Lines | _Screen"]:
    console = open_console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal:
        yield _Lines()
        return
    with closing(_Screen(console, first_status)) as screen:
        yield screen


class _Screen:
    def __init__(self, console: Console, first_status: str) -> None:
        area = partial(Live, console=console, transient=True, redirect_stdout=False)
        self._spinner = area(Spinner("line", Text(printable(first_status))))
        self._live = area(auto_refresh=False)
        self._start(self._spinner)

    def close(self) -> None:
        for live in (self._spinner, self._live):
            with suppress(OSError):
                live.stop()

    def _start(self, live: Live) -> None:
        live.start(refresh=True)
        # A recorder that is killed could not restore a hidden cursor.
        live.console.show_cursor()

    def tell(self, line: str) -> None:
        """It stays, above the status."""
        with suppress(OSError):
            self._live.console.print(Text(printable(line)), soft_wrap=True)

    def show(self, status: str, budget: _Budget = ()) -> None:
        shares = _shares(budget)
        width = max((len(name) for name, _ in shares), default=0)
        rows = [
            f"\n  {name:<{width}} {share:>4.0%} {'#' * round(share * _BAR_WIDTH)}"
            for name, share in shares
        ]
        text = Text.assemble((printable(status), "bold"), f"\n{_HEADING}" * bool(rows), *rows)
        with suppress(OSError):  # The recording outlives a terminal that was closed.
            if self._spinner.is_started:
                self._spinner.stop()
                self._start(self._live)
            self._live.update(text, refresh=True)


class _Lines:
    def __init__(self) -> None:
        self._begun_s, self._due_s = time.monotonic(), _FIRST_LINE_S

    def show(self, status: str, budget: _Budget = ()) -> None:
        elapsed_s = time.monotonic() - self._begun_s
        if elapsed_s < self._due_s:
            return
        self._due_s = elapsed_s + min(max(elapsed_s / 4, _MIN_GAP_S), _MAX_GAP_S)
        parts = ", ".join(f"{name} {share:.0%}" for name, share in _shares(budget))
        self.tell(status + f" | {_HEADING}: {parts}" * bool(parts))

    def tell(self, line: str) -> None:
        with suppress(OSError):  # And a pipe whose reader has left.
            print(printable(line), file=sys.stderr, flush=True)


def _shares(budget: _Budget) -> list[tuple[str, float]]:
    """The largest lines, in the budget's own order, so that rows do not jump about."""
    total_s = sum(line.seconds for line in budget)
    shown = [line for line in budget if line.seconds > _MIN_SHARE * total_s]
    largest = sorted(shown, key=lambda line: -line.seconds)[:_MAX_ROWS]
    return [
        (printable(f"{line.phase} {line.state}".strip()), line.seconds / total_s)
        for line in shown
        if line in largest
    ]
