"""The settings that the analysis reads from a server's command line, and its changed options."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from stallscope.engines.defaults import changed_options
from stallscope.engines.engine import Engine
from stallscope.engines.flags import flag_values
from stallscope.run.manifest import Server

_PLAIN_VALUE = re.compile(r"-?\d{1,15}(\.\d{1,9})?|\w[\w-]{0,15}")


def with_command_line(
    server: Server,
    engine: Engine,
    arguments: Sequence[str],
    environment: Mapping[str, str] | None = None,
) -> Server:
    settings = dict(server.settings)
    for flag, value in flag_values(arguments, engine.knobs).items():
        if name := engine.flags.get(flag.partition(".")[0]):
            settings[name] = value if _PLAIN_VALUE.fullmatch(value) and "." not in flag else "on"
    asked = settings.get(engine.slots_setting or "", "")
    slots = server.slots or (int(asked) if re.fullmatch(r"[1-9]\d{0,8}", asked) else None)
    options = changed_options(engine, arguments, environment or {})
    options = server.options if options is None else options
    return msgspec.structs.replace(server, settings=settings, slots=slots, options=options)
