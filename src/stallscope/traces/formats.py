"""Tells from its first bytes which reader a file needs, or what to do with it instead."""

import codecs
import re
from collections.abc import Callable

from stallscope.traces.pytorch.reading import read_pytorch
from stallscope.traces.source import NoTraceError, Source
from stallscope.traces.store import Reading, Store

Reader = Callable[[Source, Store], Reading]

_START_BYTES = 2**16
_JSON = re.compile(rb'\s*(?:{\s*(?:["}]|$)|\[\s*(?:[]{["]|$|-?\d+\s*,))')


def reader_for(source: Source) -> Reader:
    start = source.peek(_START_BYTES).removeprefix(codecs.BOM_UTF8)
    if _JSON.match(start):
        return read_pytorch
    raise NoTraceError(source.path, "is not a trace")
