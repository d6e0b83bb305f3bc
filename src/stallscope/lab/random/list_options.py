"""Prints the options of vLLM or SGLang as JSON. It runs in that engine's Python, by itself."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def _of_vllm() -> tuple[argparse.ArgumentParser, dict[str, object]]:
    serve = importlib.import_module("vllm.entrypoints.cli.serve")
    parser = importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    variables = {}
    for name, read in importlib.import_module("vllm.envs").environment_variables.items():
        with suppress(Exception):
            variables[name] = read()
    return serve.make_arg_parser(parser), variables


def _of_sglang() -> tuple[argparse.ArgumentParser, dict[str, object]]:
    parser, environ = argparse.ArgumentParser(), importlib.import_module("sglang.srt.environ")
    importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    fields = vars(environ.Envs).items()
    return parser, {n: f.default for n, f in fields if isinstance(f, environ.EnvField)}


def _plain(value: object) -> str | None:
    return str(value) if type(value) in (bool, int, float, str) else None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _options(parser: argparse.ArgumentParser, variables: dict[str, object]) -> Iterator[Any]:
    for action in parser._actions:
        if action.option_strings and action.default != argparse.SUPPRESS:
            names = sorted(action.option_strings, key=lambda name: not name.startswith("--"))
            number = getattr(action.type, "__name__", "")
            # Where any text is allowed too, vLLM lists the usual values in place of a name.
            listed = action.metavar if isinstance(action.metavar, list) else ()
            yield {
                "names": [name for name in names if name == names[0] or "--no-" not in name],
                "negations": [name for name in names[1:] if "--no-" in name],
                "default": _plain(action.default),
                "is_switch": action.nargs == 0,
                "is_number": "int" in number or "float" in number or _is_count(action.default),
                "choices": [text for text in map(_plain, action.choices or listed) if text],
            }
    for name, value in variables.items():
        if name not in os.environ:
            kinds = {"is_switch": type(value) is bool, "is_number": type(value) in (int, float)}
            yield {"names": [name], "default": _plain(value), **kinds}


if __name__ == "__main__":
    found = list(_options(*{"vllm": _of_vllm, "sglang": _of_sglang}[sys.argv[1]]()))
    print(f"\n{json.dumps(found)}")
