"""What bounds a server with nothing to fix, as far as that shows from outside it."""

from stallscope.analysis.timeline import Timeline
from stallscope.causes.results import Limit

_SATURATED = 0.7


def find_limit(timeline: Timeline) -> Limit | None:
    host, cost = timeline.host, timeline.step_cost
    if host is None or not cost.step_s:
        return None
    busy_s = timeline.busy_s.sum()
    on_cpu = host.run_s.sum() / busy_s
    step = f"a step of {cost.batch:.0f} stream(s) takes {cost.step_s * 1000:.1f} ms"
    if host.gpu_busy_s is not None:
        on_gpu = host.gpu_busy_s.sum() / busy_s
        if on_gpu >= _SATURATED:
            return Limit("gpu", f"kernels ran {on_gpu:.0%} of the busy time, and {step}")
        if on_cpu >= _SATURATED:
            evidence = (
                f"the engine's thread ran {on_cpu:.0%} of the busy time, kernels only {on_gpu:.0%}"
            )
            return Limit("host-work", f"{evidence}, and {step}")
    elif on_cpu >= _SATURATED and not host.uses_accelerator:
        return Limit("cpu", f"the engine computed {on_cpu:.0%} of the busy time, and {step}")
    return None
