"""The Python API of `bisect`."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from stallscope.comparison.agreement import WRONG
from stallscope.comparison.metrics import criterion_of
from stallscope.comparison.regression_results import Bisection, Culprit, Tried
from stallscope.comparison.results import Ratio
from stallscope.engines.api_keys import server_address
from stallscope.errors import InputError
from stallscope.experiments.commands import GivenCommand, read_command, shell_line, without_secrets
from stallscope.experiments.edits import Command, edits_between, with_defaults
from stallscope.load.options import Load, PathLike
from stallscope.run.documents import replace_file
from stallscope.run.experiment import BISECT_COMMAND, BISECT_FILE, BisectManifest
from stallscope.run.stored import command_of, read_manifest
from stallscope.run.writer import check_unused
from stallscope.workflows.experiment.runner import locked_directory, unfinished_or_new
from stallscope.workflows.pages import run_name, with_markdown_and_page
from stallscope.workflows.regression.bisecting import Bisecting
from stallscope.workflows.regression.starts import Starter

_PLACE = "{}"


def bisect(
    url: str,
    load: Load | None = None,
    *,
    bad: GivenCommand,
    good: GivenCommand | None = None,
    over: Sequence[str] = (),
    metric: str = "e2e_ms",
    ready_timeout: float | None = None,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    announce: Callable[[str], None] | None = None,
) -> Bisection:
    """Restart a server at `url` until it is known what makes the command `bad` slower than `good`.

    Without `good`, that is the engine's defaults. With `over`, each value replaces {} in `bad`, and
    the first slow one is found. The same arguments resume a search that was interrupted.
    """
    address, load = server_address(url, api_key, headers, ca_file), load or Load()
    slow, fast = read_command("--bad", bad), None if good is None else read_command("--good", good)
    values, metric = _check_values(over, slow, fast), criterion_of(metric, 2).metric
    differences = values or _said_edits(fast or with_defaults(slow, keep_sizes=False), slow)
    if not differences:
        raise InputError("the commands differ in no flag or variable")
    identity = without_secrets([*slow, "", *(fast or ()), "", *values], urls=[url]), load
    manifest = BisectManifest(digest=hashlib.sha256(repr(identity).encode()).hexdigest())
    directory = Path(out or unfinished_or_new(manifest, lambda run: (run / BISECT_FILE).exists()))
    if command_of(directory) != BISECT_COMMAND:
        check_unused(directory)
    elif read_manifest(directory, BisectManifest) != manifest:
        raise InputError(f"{directory} holds a search of other commands; choose another --out")
    starter = Starter(address, load, metric, ready_timeout, directory, announce or (lambda _: None))
    search, finished = Bisecting(starter), False
    with locked_directory(directory, manifest):
        with suppress(KeyboardInterrupt):
            if values:
                filled = [tuple(word.replace(_PLACE, one) for word in slow) for one in values]
                search.among_values(filled, values)
            else:
                fast = fast or _working_defaults(starter, slow)
                differences = _said_edits(fast, slow)
                search.among_edits(fast, slow, edits_between(fast, slow))
            finished = True
        result = _result(search, differences, finished=finished)
        if finished:
            replace_file(directory / BISECT_FILE, result)
    return with_markdown_and_page(result, directory, html)


def _check_values(over: Sequence[str], bad: Command, good: Command | None) -> tuple[str, ...]:
    values = tuple(value.strip() for value in ([over] if isinstance(over, str) else over))
    if values and (good or not any(_PLACE in word for word in bad)):
        raise InputError(f"--over takes one command, --bad, with {_PLACE} where its values go")
    if values and not (1 < len(set(values)) == len(values) and all(values)):
        raise InputError("--over takes two or more different values, from the good to the bad")
    return values


def _said_edits(good: Command, bad: Command) -> tuple[str, ...]:
    return tuple(map(str, edits_between(good, bad)))


def _working_defaults(starter: Starter, bad: Command) -> Command:
    """A server may not fit its device with the default slots and cache."""
    plain, sized = (with_defaults(bad, keep_sizes=keep) for keep in (False, True))
    if not edits_between(sized, bad) or (first := starter.of(plain, ())).runs:
        return plain
    first.label = ("the engine's defaults",)
    return sized


def _result(search: Bisecting, differences: tuple[str, ...], *, finished: bool) -> Bisection:
    starter, slowdown = search.starter, search.slowdown
    every = [one for one in starter.known.values() if one.count]
    good = next((one for one in every if one.runs), None)
    tried = tuple(
        Tried(
            one.label,
            one.count,
            starter.figure(one) / starter.figure(good) if good and one.runs else None,
            one.error,
        )
        for one in every
    )
    is_slower = bool(slowdown and slowdown.low and slowdown.low > 1)
    return Bisection(
        run=run_name(starter.directory),
        ending="interrupted" if not finished else "found" if is_slower else "not-slower",
        summary=_summary(search, finished=finished, is_slower=is_slower),
        metric=starter.metric,
        slowdown=slowdown,
        culprits=tuple(search.culprits),
        mended=shell_line(search.mended) if search.mended else None,
        left=search.left,
        answers=search.answers,
        differences=differences,
        starts=sum(one.count for one in every),
        tried=tried,
        explanation=search.explanation,
        warnings=tuple(search.warnings),
    )


def _summary(search: Bisecting, *, finished: bool, is_slower: bool) -> str:
    if not (finished and search.slowdown):
        return "The search was interrupted. The same command resumes it."
    if not is_slower:
        return (
            f"The bad command is not clearly slower: {_times(search.slowdown)}. A longer load, or "
            "one more like the slow traffic, may show it."
        )
    found = "; ".join(
        f"{one.change} {'together cause' if ' and ' in one.change else 'causes'} {_times(one)}"
        for one in search.culprits
    )
    left = f" Mended, it is at {_times(search.left)}." if search.left else ""
    if search.answers and search.answers.status == WRONG:
        left += " But it then answers differently, so check that before you use it."
    opening = f"The bad command is {_times(search.slowdown)} as slow."
    return f"{opening} {found or 'No cause was found'}.{left}"


def _times(ratio: Ratio | Culprit) -> str:
    return f"{ratio.ratio:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"
