"""The parts of an event that are read. msgspec skips the rest without building it."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from msgspec import Raw, field

from stallscope.run.tables import UNKNOWN

Whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_ABSENT = Raw(b"null")
_NAN = float("nan")
# From here on, a float of microseconds no longer tells nanoseconds apart.
EXACT_FLOAT_US = 2**43


class Args(msgspec.Struct, frozen=True, gc=False):
    """Arguments that few events need stay raw JSON until they are used."""

    correlation: Whole = UNKNOWN
    device: Whole | str | None = None
    stream: Whole | str | None = None
    size_bytes: Whole | None = field(default=0, name="bytes")
    grid: Raw = _ABSENT
    block: Raw = _ABSENT
    shapes: Raw = field(default=_ABSENT, name="Input Dims")
    old_shapes: Raw = field(default=_ABSENT, name="Input dims")
    types: Raw = field(default=_ABSENT, name="Input type")
    collective: Any = field(default=None, name="Collective name")
    elements_in: Any = field(default=None, name="In msg nelems")
    elements_out: Any = field(default=None, name="Out msg nelems")
    dtype: Any = None
    group_size: Any = field(default=None, name="Group size")
    group_name: Any = field(default=None, name="Process Group Name")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    source_rank: Any = field(default=None, name="Src Rank")
    target_rank: Any = field(default=None, name="Dst Rank")


class Event(msgspec.Struct, frozen=True, gc=False):
    """`ts` and `dur` are microseconds. The category alone tells a span from a flow."""

    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Whole | float = _NAN
    dur: float = _NAN
    args: Args = Args()


class _ExactEvent(Event, frozen=True, gc=False):
    ts: Decimal = Decimal("nan")  # type: ignore[assignment]


class EventDecoder:
    """Takes times as floats, until it meets one that is too large for that."""

    def __init__(self) -> None:
        self._decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(list[Event], strict=False)
        self._exact = False

    def __call__(self, array: bytes | bytearray) -> list[Event]:
        events: list[Event] = self._decoder.decode(array)
        if not self._exact and _rounded(events):
            self._exact = True
            self._decoder = msgspec.json.Decoder(list[_ExactEvent], strict=False)
            return self(array)
        return events


def _rounded(events: Sequence[Event]) -> bool:
    sample = events[:: len(events) // 64 + 1]
    return any(event.ts >= EXACT_FLOAT_US for event in sample) and any(
        type(event.ts) is float and event.ts >= EXACT_FLOAT_US for event in events
    )


_STRING = r'"(?:[^"\\]|\\.)*+"?'
_NAME = re.compile(r'("name"\s*:\s*")(.*?)("\s*(?:,\s*"\w+"\s*:|}\s*$))', re.DOTALL)
_NO_NUMBER = re.compile(
    rf"({_STRING})|-?\b(?:inf|infinity|nan)\b(?:\(ind\))?|(?<=:)\s*(?=[,}}])", re.I | re.S
)
_ARGS = re.compile(r',\s*"args"\s*:.*', re.DOTALL)
_NEEDED = re.compile(r'"(?:correlation|device|stream|bytes)"\s*:\s*\d+')


def repaired(event: bytes) -> list[bytes]:
    """Valid forms of an event that Kineto wrote wrongly, the most complete first.

    It copies names without escaping them, prints `inf`, and leaves some values empty.
    """
    text = _NAME.sub(_escape_name, event.decode(errors="replace"), count=1)
    whole = _NO_NUMBER.sub(lambda found: found[1] or "null", text)
    bare = _ARGS.sub(lambda args: f',"args":{{{",".join(_NEEDED.findall(args[0]))}}}}}', text)
    return [whole.encode(), bare.encode()]


def _escape_name(found: re.Match[str]) -> str:
    try:
        msgspec.json.decode(f'"{found[2]}"')
    except msgspec.DecodeError:
        return found[1] + msgspec.json.encode(found[2]).decode()[1:-1] + found[3]
    return found[0]
