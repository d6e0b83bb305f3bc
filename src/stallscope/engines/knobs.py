"""The flags of an engine that experiments may change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from stallscope.run.experiment import Change

# The run's settings by name: those of the command line, and those that the engine reported.
Settings = Mapping[str, str]
# Implied settings: the size of a KV cache that all slots share, and whether that is certain.
UNIFIED_TOKENS, UNIFIED = "unified_kv_tokens", "kv_unified"
NumericKnob = Callable[[int, Settings], Change | None]


def _no_knob(value: int, settings: Settings) -> None:
    return None


def numeric_flag(flag: str, *drop: str) -> NumericKnob:
    return lambda value, settings: Change((flag, str(value)), drop)


class Feature(Enum):
    CUDA_GRAPHS = auto()
    ASYNC_SCHEDULING = auto()
    PREFIX_CACHING = auto()
    SPECULATION = auto()
    LOCKED_WEIGHTS = auto()
    WEIGHTS_ON_DEVICE = auto()


@dataclass(frozen=True)
class Switch:
    """Turns a `feature` on or off, on a server whose `setting` has one of the values `when`, or
    any."""

    feature: Feature
    change: Change
    setting: str | None = None
    when: tuple[str, ...] = ()

    def fits(self, settings: Settings) -> bool:
        if self.setting is None:
            return True
        return self.setting in settings and (not self.when or settings[self.setting] in self.when)


@dataclass(frozen=True)
class Knobs:
    # The word of a command after which its flags are the engine's own, and not a wrapper's.
    programs: tuple[str, ...] = ()
    # How a command begins.
    start: tuple[str, ...] = ()
    # Short flags to their long names.
    long_names: Mapping[str, str] = field(default_factory=dict)
    # Flags that take no value, besides those that begin with --no-, --enable- or --disable-.
    bare_flags: tuple[str, ...] = ()
    # A flag, to the reported setting that it moves.
    shown_by: Mapping[str, str] = field(default_factory=dict)
    usual_start_s: float = 120.0
    switches: tuple[Switch, ...] = ()
    slots: NumericKnob = _no_knob
    threads: NumericKnob = _no_knob
    step_tokens: NumericKnob = _no_knob
    kv_tokens: NumericKnob = _no_knob
    # The settings that limit a step's tokens, to their flags.
    step_limits: Mapping[str, str] = field(default_factory=dict)
    # The settings that give the KV cache a size, which otherwise takes the free memory.
    kv_sizes: tuple[str, ...] = ()
