"""A JSON Schema of results that the results of later versions satisfy too."""

from typing import Any

import msgspec


def json_schema(title: str, kinds: tuple[type, ...]) -> bytes:
    """Of a document that is one of the `kinds`. Each definition has a line to itself."""
    choices, definitions = msgspec.json.schema_components(kinds)
    opening = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": title,
        "anyOf": choices,
    }
    printed = {name: _as_printed(definitions[name]) for name in sorted(definitions)}
    return b'{\n%b,\n"$defs": {\n%b\n}\n}\n' % (_lines(opening), _lines(printed))


def _as_printed(definition: dict[str, Any]) -> dict[str, Any]:
    """msgspec describes what it would read. A key with a default is printed all the same."""
    if "enum" in definition:
        # Later versions add states and endings.
        known = definition.pop("enum")
        return definition | {"type": "string", "examples": known}
    for field in definition["properties"].values():
        field.pop("default", None)
    return definition | {"required": list(definition["properties"])}


def _lines(members: dict[str, Any]) -> bytes:
    return b",\n".join(msgspec.json.encode({key: value})[1:-1] for key, value in members.items())
