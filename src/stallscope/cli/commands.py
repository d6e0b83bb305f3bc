"""Declares a command's options, a line each, and hands them over as the Python API takes them."""

import os
import sys
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any, TypeVar, cast

from typer import Argument, Option

from stallscope.cli import output
from stallscope.errors import InputError

_PRINTING = ("json", "markdown", "verbose")

_Function = Callable[..., None]
_Number = TypeVar("_Number", int, float)


def argument(name: str, kind: Any, metavar: str, text: str, **more: Any) -> Parameter:
    """It is required, unless `kind` admits None."""
    default = None if type(None) in getattr(kind, "__args__", ()) else Parameter.empty
    annotation = Annotated[kind, Argument(metavar=metavar, help=text, **more)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def option(
    flags: str,
    kind: Any,
    metavar: str | None,
    text: str,
    shown: str = "",
    *,
    default: Any = None,
    panel: str | None = None,
    choices: tuple[str, ...] = (),
) -> Parameter:
    """Its first flag names it. `shown` is what the help says of a default that the API has."""
    declared = Option(
        *flags.split(),
        metavar=metavar,
        help=text,
        show_default=shown or (default is not None and kind is not bool),
        rich_help_panel=panel,
        autocompletion=(lambda: choices) if choices else None,
    )
    name = flags.split()[0].partition("/")[0].lstrip("-").replace("-", "_")
    annotation = Annotated[kind | None, declared]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def switch(flag: str, text: str, panel: str | None = None) -> Parameter:
    return option(flag, bool, None, text, default=False, panel=panel)


def takes(*parameters: Parameter) -> Callable[[_Function], _Function]:
    """The command gets those that have a value as keywords, and those on printing as its `form`.

    Its errors become exit statuses.
    """

    def declare(command: _Function) -> _Function:
        def run(**given: Any) -> None:
            printing = {name: given.pop(name) for name in _PRINTING if name in given}
            form = output.Form(**printing, html=not given.get("no_html"), out=given.get("out"))
            with output.exit_statuses(form):
                if form.json and form.markdown:
                    raise InputError(
                        "choose --json or --markdown; --out DIR writes the Markdown too"
                    )
                command(**({"form": form} if printing else {}), **_for_api(given))

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        cast(Any, run).__signature__ = Signature(parameters)
        return run

    return declare


def parse_numbers(flag: str, text: str, number: Callable[[str], _Number]) -> list[_Number]:
    try:
        return [number(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(f"{flag} takes numbers such as 4 or 1,2,4, not {text!r}") from error


def _for_api(options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value not in (None, [])}
    if "launch" in given:
        _check_after_dashes(given["launch"])
    if "api_key_env" in given:
        given["api_key"] = _read_api_key(given.pop("api_key_env"))
    if "header" in given:
        given["headers"] = _parse_headers(given.pop("header"))
    for name in given.keys() & {"no_html", "no_trials"}:
        given[name.removeprefix("no_")] = not given.pop(name)
    return given


def _check_after_dashes(command: list[str]) -> None:
    """A stray word, as in `--concurrency 1 4`, must not be run as a program."""
    if sys.argv[-len(command) - 1 :] != ["--", *command]:
        where = "a server's command goes after --, and its URL before"
        raise InputError(f"unexpected argument {command[0]!r}; {where}")


def _read_api_key(variable: str) -> str:
    if not (key := os.environ.get(variable)):
        # Not quoted, since people put the key itself here.
        raise InputError("--api-key-env takes the name of a variable, and that one is not set")
    return key


def _parse_headers(lines: list[str]) -> dict[str, str]:
    if not all(":" in line for line in lines):
        raise InputError("--header takes a name, a colon and a value, as in 'X-Team: search'")
    headers: dict[str, str] = {}
    for name, _, value in (line.partition(":") for line in lines):
        name, value = name.strip().title(), value.strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
