"""Writes selectors. A label's value is always quoted, whoever it comes from."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from stallscope.errors import InputError

_MATCH = re.compile(r"\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*(.*?)\s*", re.ASCII | re.DOTALL)


def matcher(label: str, operator: str, value: str) -> str:
    name = label if re.fullmatch(r"[A-Za-z_]\w*", label, re.ASCII) else _quoted(label)
    return f"{name}{operator}{_quoted(value)}"


def any_of(values: Iterable[str]) -> str:
    """A regular expression. RE2 refuses some of the escapes that `re.escape` writes."""
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", one) for one in sorted(set(values)))


def selector(name: str, *matchers: str) -> str:
    return "{" + ",".join([matcher("__name__", "=", name), *matchers]) + "}"


def parse_matches(given: Sequence[str] | Mapping[str, str] | str) -> list[str]:
    """Several values of one label are alternatives."""
    if isinstance(given, Mapping):
        given = [f"{label}={_quoted(str(value))}" for label, value in given.items()]
    equal: dict[str, list[str]] = {}
    others = []
    for text in [given] if isinstance(given, str) else given:
        if not (found := _MATCH.fullmatch(text)) or not text.isprintable():
            raise InputError(f"--match takes LABEL=VALUE, as in job=vllm; not {text!r:.80}")
        label, operator, value = found[1], found[2], _unquoted(found[3])
        if operator == "=":
            equal.setdefault(label, []).append(value)
        else:
            others.append(matcher(label, operator, value))
    return [*(matcher(label, "=~", any_of(values)) for label, values in equal.items()), *others]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text)) if text[:1] == '"' else text
    except ValueError:
        return text
