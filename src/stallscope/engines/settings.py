"""Effective settings from a server's command line. Only listed flags are kept."""

import re
from collections.abc import Sequence

import msgspec

from stallscope.engines.engine import Engine
from stallscope.engines.flags import flag_values
from stallscope.run.manifest import Server

_PLAIN_VALUE = re.compile(r"-?\d{1,15}(\.\d{1,9})?|\w[\w-]{0,15}")


def with_command_line(server: Server, engine: Engine, arguments: Sequence[str]) -> Server:
    settings = dict(server.settings)
    for flag, value in flag_values(arguments, engine.knobs).items():
        if name := engine.flags.get(flag.partition(".")[0]):
            settings[name] = value if _PLAIN_VALUE.fullmatch(value) and "." not in flag else "on"
    asked = settings.get(engine.slots_setting or "", "")
    slots = server.slots or (int(asked) if re.fullmatch(r"[1-9]\d{0,8}", asked) else None)
    return msgspec.structs.replace(server, settings=settings, slots=slots)
