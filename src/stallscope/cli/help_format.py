"""Plain help, in sections and with examples. Drawing it with rich takes as long as all the rest."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from typer import Typer
from typer.core import TyperCommand, TyperGroup

from stallscope.cli.examples import EXAMPLES

_WIDEST = 100
_FIRST_SECTIONS = ("Arguments", "Options")
_QUESTIONS = {
    "Why is it slow, and is this speed normal?": ("diagnose", "watch", "history", "explain"),
    "Did my change help, and which setting is to blame?": (
        "compare",
        "experiment",
        "bisect",
        "gate",
    ),
    "How much can it take?": ("bench", "predict", "roofline"),
    "Can the kernels or the drive be faster?": ("trace", "tune", "storage"),
    "How do I read or share a run?": ("report", "export", "schema"),
    "Does stallscope work here?": ("demo", "doctor", "lab"),
}
_WRAPPED_DEFAULT = re.compile(r"(?<=default: )\((.*)\)(?=]$)")

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _PlainHelp:
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Not wrapped, so that an example can be pasted."""
        with formatter.section("Examples"):
            for example in EXAMPLES[ctx.command_path.partition(" ")[2]]:
                formatter.write(f"  {example}\n")


class Command(_PlainHelp, TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _FIRST_SECTIONS}
        for parameter in self.get_params(ctx):
            if not (record := parameter.get_help_record(ctx)):
                continue
            name, text, title = *record, getattr(parameter, "rich_help_panel", None) or "Options"
            if parameter.param_type_name == "argument":
                name, title = parameter.metavar or name, "Arguments"
            sections.setdefault(title, []).append((name, _WRAPPED_DEFAULT.sub(r"\1", text)))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


class Group(_PlainHelp, TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # Straight to a command's help: to convert this group's options, typer imports pydantic.
        if "--help" in args and args[0] in self.commands and not ctx.resilient_parsing:
            self.commands[args[0]].make_context(args[0], args[1:], parent=ctx)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """By the question that they answer, each with the first line of its help."""
        sections: dict[str, list[tuple[str, str]]] = {}
        width = max(map(len, self.commands))
        for name in sorted(self.commands, key=_place):
            summary = (self.commands[name].help or "").partition("\n")[0]
            title = next((q for q, names in _QUESTIONS.items() if name in names), "Commands")
            sections.setdefault(title, []).append((name.ljust(width), summary))
        for title, records in sections.items():
            formatter.write_paragraph()
            formatter.write_text(title if title.endswith("?") else f"{title}:")
            with formatter.indentation():
                formatter.write_dl(records)


def _place(name: str) -> int:
    every = [one for names in _QUESTIONS.values() for one in names]
    return every.index(name) if name in every else len(every)


class App(Typer):
    def __init__(self, *, cls: type[Group] = Group, **options: Any) -> None:
        super().__init__(
            cls=cls,
            no_args_is_help=True,
            rich_markup_mode=None,
            pretty_exceptions_enable=False,
            context_settings={"max_content_width": _WIDEST},
            **options,
        )

    def command(self, name: str | None = None, **options: Any) -> Callable[[_Function], _Function]:
        return super().command(name, cls=Command, **options)
