"""Prints results and errors, and turns them into exit statuses.

It imports what it needs when it needs it, so that --help and the first request come sooner.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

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


def print_json(document: object) -> None:
    """In ASCII: JSON itself lets C1 and bidi controls through to the terminal."""
    from stallscope.run.documents import pretty_json

    text = pretty_json(document).decode()
    escaped = _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
    sys.stdout.buffer.write(escaped.encode())
    sys.stdout.buffer.flush()


def print_result(
    result: Any,
    as_json: bool,
    as_markdown: bool = False,
    describe: Callable[[Any], Document] | None = None,
) -> None:
    """`describe` is for a result that has no page, and that `document_of` does not know."""
    if as_json:
        print_json(result)
        return
    from stallscope.report.render.markdown import markdown
    from stallscope.report.results.any_result import document_of

    document = (describe or document_of)(result)
    if as_markdown:
        print(markdown(document), end="")
    else:
        print_document(document)


def print_document(document: Document, *, stderr: bool = False) -> None:
    from stallscope.report.render import terminal

    terminal.show(document, open_console(stderr=stderr))


def tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def finish_recording(result: Measurement, as_json: bool) -> None:
    from stallscope.comparison.experiment_results import ProvedDiagnosis
    from stallscope.run.manifest import Ending

    print_result(result, as_json)
    if result.error:
        fail(result.error, SERVER_FAILED)
    if result.ending is Ending.WRITE_FAILED:
        fail(f"cannot write to {result.run}; free some space or choose another --out", BAD_INPUT)
    if result.ending is Ending.WORKER_GONE:
        fail(
            "one of the load's processes died or was cut off; it may have run out of memory",
            BAD_INPUT,
        )
    if isinstance(result, ProvedDiagnosis):
        if result.proof.ending == "interrupted":
            raise typer.Exit(INTERRUPTED)
        result = result.proof.after
    if result.slo and not result.slo.met:
        fail("the SLO was not met", GATE_FAILED)


@contextmanager
def exit_statuses(as_json: bool, *, html: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        fail(str(error), BAD_INPUT)
    except ServerError as error:
        if as_json:
            from stallscope.cli.json_output import NoRun

            print_json(NoRun(error=str(error)))
        fail(str(error), SERVER_FAILED, "\n".join(getattr(error, "__notes__", ())))
    except Interrupted as interrupted:
        from stallscope.workflows.api import analyse

        print_result(analyse(interrupted.run, html=html), as_json)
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


def present_step(diagnosis: Diagnosis, as_json: bool) -> None:
    """The verdict and the findings alone."""
    from stallscope.report.document import Document
    from stallscope.report.results.any_result import document_of

    whole = document_of(diagnosis)
    print_document(Document(headline=whole.headline, findings=whole.findings), stderr=as_json)


def fail(message: str, status: int, quoted: str = "") -> NoReturn:
    console = open_console(stderr=True)
    console.print(f"stallscope: {printable(message)}", style="red", soft_wrap=True)
    for line in quoted.splitlines():
        console.print(f"  | {printable(line)}", soft_wrap=True)
    raise typer.Exit(status)
