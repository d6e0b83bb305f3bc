"""Prints results and errors, and turns them into exit statuses.

It imports what it needs when it needs it, so that --help and the first request come sooner.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import typer

from stallscope.cli.consoles import open_console
from stallscope.errors import InputError, Interrupted, ServerError
from stallscope.report.plain import printable

if TYPE_CHECKING:
    from stallscope.diagnosis.results import Diagnosis, Measurement
    from stallscope.report.document import Document

GATE_FAILED = 1
BAD_INPUT = 2
SERVER_FAILED = 3
# What `git bisect run` takes for a commit that cannot be tested.
UNTESTABLE = 125
INTERRUPTED = 130

_NOT_ASCII = re.compile(r"[^\x00-~]+")


@dataclass(frozen=True, kw_only=True)
class Form:
    """How a result is printed. With `html` it has a page, in `out` or else in its run."""

    json: bool = False
    markdown: bool = False
    verbose: bool = False
    html: bool = True
    out: Path | None = None


class Failure(NamedTuple):
    message: str
    status: int


def print_json(document: object) -> None:
    """In ASCII: JSON itself lets C1 and bidi controls through to the terminal."""
    from stallscope.run.documents import pretty_json

    text = pretty_json(document).decode()
    escaped = _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
    sys.stdout.buffer.write(escaped.encode())
    sys.stdout.buffer.flush()


def print_result(
    result: Any,
    form: Form,
    failure: Failure | None = None,
    describe: Callable[[Any], Document] | None = None,
) -> None:
    """Then it exits with the `failure`, for which a screen leaves room.

    `describe` is for a result that has no page, and that `document_of` does not know.
    """
    if form.json:
        print_json(result)
    else:
        from stallscope.report.results.any_result import document_of

        _print_document((describe or document_of)(result), form, failure)
    if failure:
        fail(*failure)


def _print_document(document: Document, form: Form, failure: Failure | None) -> None:
    from stallscope.report.document import Detail
    from stallscope.report.render import terminal
    from stallscope.report.render.markdown import markdown

    if form.markdown:
        print(markdown(document, Detail.FULL if form.verbose else Detail.SUMMARY), end="")
    elif form.verbose:
        terminal.show(document, open_console(), _page(document, form))
    else:
        error = _error_line(failure.message) if failure else ""
        closing = terminal.Closing(_how_to_see_all(document), _page(document, form), error)
        terminal.show_screen(document, open_console(), closing)


def _page(document: Document, form: Form) -> str:
    from stallscope.workflows.pages import PAGE_FILE, run_name

    if not (form.html and (directory := form.out or document.run)):
        return ""
    return run_name(file) if (file := Path(directory, PAGE_FILE)).is_file() else ""


def _how_to_see_all(document: Document) -> str:
    from stallscope.report.results.next_steps import as_argument, command
    from stallscope.run.experiment import BISECT_COMMAND
    from stallscope.run.stored import command_of

    if not document.run or command_of(Path(document.run)) in (None, BISECT_COMMAND):
        return "add --verbose"
    return command("report", as_argument(document.run), "--verbose")


def tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def finish_recording(result: Measurement, form: Form) -> None:
    from stallscope.comparison.experiment_results import ProvedDiagnosis

    proof = result.proof if isinstance(result, ProvedDiagnosis) else None
    interrupted = proof and proof.ending == "interrupted"
    failure, slo = _failure_of(result), (proof.after if proof else result).slo
    if slo and not (slo.met or failure or interrupted):
        failure = Failure("the SLO was not met", GATE_FAILED)
    print_result(result, form, failure)
    if interrupted:
        raise typer.Exit(INTERRUPTED)


def _failure_of(result: Measurement) -> Failure | None:
    from stallscope.run.manifest import Ending

    if result.error:
        return server_failure(result.error)
    message = {
        Ending.WRITE_FAILED: f"cannot write to {result.run}; free some space or choose another "
        "--out",
        Ending.WORKER_GONE: "one of the load's processes died or was cut off; it may have run out "
        "of memory",
    }.get(result.ending)
    return Failure(message, BAD_INPUT) if message else None


def server_failure(error: str | None) -> Failure | None:
    return Failure(error, SERVER_FAILED) if error else None


@contextmanager
def exit_statuses(form: Form) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        fail(str(error), BAD_INPUT)
    except ServerError as error:
        if form.json:
            from stallscope.cli.json_output import NoRun

            print_json(NoRun(error=str(error)))
        fail(str(error), SERVER_FAILED, "\n".join(getattr(error, "__notes__", ())))
    except Interrupted as interrupted:
        from stallscope.workflows.api import analyse

        print_result(analyse(interrupted.run, html=form.html), form)
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Shown on a terminal only."""
    console = open_console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Reading", total=None)

        def show(done: int, total: int) -> None:
            doing = "Reading" if done < total else "Analysing"
            bar.update(task, description=doing, completed=done, total=total)

        yield show


def announce(heading: str) -> None:
    open_console(stderr=True).print(f"\n{printable(heading)}", style="bold cyan")


def present_step(diagnosis: Diagnosis, form: Form) -> None:
    """The verdict and the findings alone."""
    from stallscope.report.document import Document
    from stallscope.report.render import terminal
    from stallscope.report.results.any_result import document_of

    whole, console = document_of(diagnosis), open_console(stderr=form.json)
    if form.verbose:
        terminal.show(whole, console)
    else:
        short = Document(headline=whole.headline, findings=whole.findings)
        terminal.show_screen(short, console, terminal.Closing(more=""))


def _error_line(message: str) -> str:
    return f"stallscope: {printable(message)}"


def fail(message: str, status: int, quoted: str = "") -> NoReturn:
    console = open_console(stderr=True)
    console.print(_error_line(message), style="red", soft_wrap=True)
    for line in quoted.splitlines():
        console.print(f"  | {printable(line)}", soft_wrap=True)
    raise typer.Exit(status)
