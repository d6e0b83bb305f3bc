"""Every cause on the host."""

from stallscope.causes.host import cpu, paging, pauses
from stallscope.causes.host.scene import Charge, HostScene

_CAUSES = (
    cpu.cpu_quota,
    cpu.cpu_contention,
    cpu.thread_oversubscription,
    pauses.process_paused,
    paging.page_faults,
    paging.storage_latency,
)


def host_charges(scene: HostScene) -> list[Charge]:
    return [charge for cause in _CAUSES if (charge := cause(scene))]
