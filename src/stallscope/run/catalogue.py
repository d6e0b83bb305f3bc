"""Every table of a run."""

from stallscope.run import deep_tables as deep
from stallscope.run import tables
from stallscope.run.memory_tables import MEMORY_TABLES
from stallscope.run.probe_tables import PROBE_TABLES

# In the order written: an outcome reaches the disk after its request and all of its chunks.
TABLES: tuple[type[tables.Row], ...] = (
    tables.Request,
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
    tables.Outcome,
)
