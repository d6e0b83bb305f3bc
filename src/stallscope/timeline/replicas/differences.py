"""How each replica's model, version and settings differ from those of most."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stallscope.run.manifest import Server

# These differ between like replicas, as places on a host do.
_OF_A_PLACE = re.compile(
    r"(?i)(^|_)(port|host|devices?|bind|rank|seed|node|gpu_id|mask|range)(_|$)"
)
# These follow from the memory that was free at the start.
_MEASURED, _ALIKE = ("num_gpu_blocks", "kv_tokens", "kv_share_of_static"), 0.1
_DEFAULT = "default"


@dataclass(frozen=True)
class Difference:
    """`kind` is the model of a replica that the URL offers beside the usual one, on purpose.

    Otherwise `model` says how its own differs, as a clause. Each of `settings` is a phrase.
    """

    kind: str = ""
    model: str = ""
    settings: tuple[str, ...] = ()


def find_differences(servers: Mapping[str, Server], front: Server) -> dict[str, Difference]:
    """Where the replicas are split evenly, the first that was named counts as usual."""
    kinds: dict[str, dict[str, Server]] = {}
    names = Counter(server.models[0] for server in servers.values() if server.models)
    offered = [name for name, _ in names.most_common() if name in front.models]
    for name, server in servers.items():
        own = next(iter(server.models), "")
        kinds.setdefault(own if own in offered[1:] else "", {})[name] = server
    return {
        name: Difference(kind, _other_model(server, alike), tuple(_other_settings(name, alike)))
        for kind, alike in kinds.items()
        for name, server in alike.items()
    }


def _other_model(own: Server, servers: Mapping[str, Server]) -> str:
    every = [_identity(server) for server in servers.values()]
    said = ("is named {}", "is loaded from {}", "has {} bytes of weights")
    for place, (value, words) in enumerate(zip(_identity(own), said, strict=True)):
        known = Counter(one[place] for one in every if one[place])
        if value and value != (usual := known.most_common(1)[0][0]):
            other = next(name for name, s in servers.items() if _identity(s)[place] == usual)
            sizes = {own.weight_bytes, servers[other].weight_bytes}
            copy = place == 1 and (len(sizes) == 1 or None in sizes)
            doubt = ", unless one is a renamed copy of the other" * copy
            return (
                f"its model {words.format(value)}, and that of {other} {words.format(usual)}{doubt}"
            )
    return ""


def _identity(server: Server) -> tuple[str, str, str]:
    size = f"{server.weight_bytes:,.0f}" if server.checkpoint and server.weight_bytes else ""
    return next(iter(server.models), ""), server.checkpoint or "", size


def _other_settings(name: str, servers: Mapping[str, Server]) -> Iterator[str]:
    every = {other: _settings(server) for other, server in servers.items()}
    # What a command line leaves out is at its default. Of the other servers it is not known.
    flags = {_key(o.name) for server in servers.values() for o in server.options or ()}
    for other, server in servers.items():
        if server.options is not None:
            every[other] = dict.fromkeys(sorted(flags), _DEFAULT) | every[other]
    for key, value in every[name].items():
        usual = Counter(own[key] for own in every.values() if key in own).most_common(1)[0][0]
        if not (value == usual or _OF_A_PLACE.search(key) or _near(key, value, usual)):
            yield f"{key} {value} (usually {usual})"


def _settings(server: Server) -> dict[str, str]:
    given = {
        _key(o.name): "set" if o.value is None else o.value or "on" for o in server.options or ()
    }
    stated = {"engine": server.engine, "version": server.version, "slots": server.slots}
    in_effect = {setting.name: setting.in_effect for setting in server.in_effect}
    every = given | server.settings | in_effect | server.libraries | stated
    return {key: str(value) for key, value in every.items() if value}


def _key(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def _near(key: str, one: str, other: str) -> bool:
    if key not in _MEASURED or not re.fullmatch(r"(\d+(\.\d+)? ){2}", f"{one} {other} ", re.ASCII):
        return False
    return abs(float(one) - float(other)) <= _ALIKE * float(other)
