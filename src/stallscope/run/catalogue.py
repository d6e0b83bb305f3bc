"""Every table of a run."""

from stallscope.run import deep_tables as deep
from stallscope.run import tables
from stallscope.run.fleet_tables import ClockReading, Exchange
from stallscope.run.memory_tables import MEMORY_TABLES
from stallscope.run.probe_tables import PROBE_TABLES

# In the order written: an outcome reaches the disk after its request and all of its chunks.
TABLES: tuple[type[tables.Row], ...] = (
    tables.Request,
    tables.Refusal,
    tables.Chunk,
    tables.ClientTime,
    tables.Metric,
    tables.Process,
    tables.ThreadTime,
    tables.ThreadState,
    tables.CgroupCpu,
    tables.CgroupMemory,
    tables.Pressure,
    tables.CpuTime,
    tables.RecorderTime,
    tables.Neighbour,
    tables.Gpu,
    tables.GpuCounters,
    tables.GpuLink,
    tables.GpuProcess,
    tables.PromptMatch,
    *MEMORY_TABLES,
    *PROBE_TABLES,
    deep.CudaCall,
    deep.OffCpu,
    deep.Stack,
    ClockReading,
    Exchange,
    tables.Outcome,
)

# The tables that a load worker fills.
CLIENT_TABLES: tuple[type[tables.Row], ...] = (
    tables.Request,
    tables.Refusal,
    tables.Chunk,
    tables.ClientTime,
    tables.Outcome,
)
