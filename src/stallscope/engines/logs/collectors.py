"""The names that log collectors put before the lines of each server."""

import re

_NAME = r"[A-Za-z][\w.@-]{0,99}"
_SOURCE = re.compile(
    r"[\s>]{0,9}(?:"
    # kubectl logs --prefix
    r"\[pod/(?P<pod>[\w.-]{1,253}/[\w.-]{1,63})\] "
    # Compose and Swarm
    rf"|(?!(?i:info|warn|warning|error|debug)\b)(?P<service>{_NAME}) +\|(?: |$)"
    # stern
    r"|(?P<tailed>[a-z][a-z\d-]{0,99}-(?:[a-z\d]{6,10}-[a-z\d]{5}|\d{1,3})) [a-z][a-z\d-]{0,62} "
    # journald and syslog, in any language. The pid changes with each process.
    r"|(?:.{0,20}?\d\d:\d\d:\d\d[\d.:+Z-]{0,16}(?: [A-Z]{3,4})?|\[ *\d{1,9}\.\d{6}\]) "
    r"(?P<host>[\w.-]{1,64}) (?P<unit>[\w.@-]{1,64})\[\d{1,9}\]: "
    # llama-server's router puts the port of each model's server behind any of those.
    r")?(?:\[ ?(?P<port>\d{4,5})\] )?",
    re.ASCII,
)


def source_of(text: str) -> str:
    """Its parts are joined by slashes. Empty for a line without a name."""
    found = _SOURCE.match(text)
    return "/".join(filter(None, found.groups())) if found and found.lastindex else ""
