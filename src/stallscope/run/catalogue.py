"""Every table of a run."""

from types import ModuleType

from stallscope.run import deep_tables, fleet_tables, memory_tables, tables
from stallscope.run.probe_tables import PROBE_TABLES
from stallscope.run.tables import Chunk, ClientTime, Outcome, Refusal, Request, Row


def _defined_in(module: ModuleType) -> list[type[Row]]:
    return [kind for kind in Row.__subclasses__() if kind.__module__ == module.__name__]


# In the order written: an outcome reaches the disk after its request and all of its chunks.
TABLES: tuple[type[Row], ...] = (
    *(kind for kind in _defined_in(tables) if kind is not Outcome),
    *_defined_in(memory_tables),
    *PROBE_TABLES,
    *_defined_in(deep_tables),
    *_defined_in(fleet_tables),
    Outcome,
)
# The tables that a load worker fills.
CLIENT_TABLES: tuple[type[Row], ...] = (Request, Refusal, Chunk, ClientTime, Outcome)
