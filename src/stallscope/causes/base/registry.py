"""Every cause. A new module in `causes` is found here without being listed."""

import importlib
import pkgutil

from stallscope import causes
from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.timeline.state import State

_MODULES = (one.name for one in pkgutil.iter_modules(causes.__path__) if not one.ispkg)
_FOUND: list[Cause] = [importlib.import_module(f"{causes.__name__}.{n}").CAUSE for n in _MODULES]
CAUSES = {one.id: one for one in sorted(_FOUND, key=lambda one: list(Source).index(one.needs))}


def detect_all(seen: object) -> list[Candidate]:
    return [found for cause in CAUSES.values() if (found := cause.detect(seen))]


def cause_of(state: State) -> str:
    """A state that has none goes by its own name."""
    return next((cause.id for cause in CAUSES.values() if state in cause.states), state.value)
