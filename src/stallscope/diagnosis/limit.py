"""Which processor is saturated in an engine with nothing to fix."""

from stallscope.diagnosis.findings import Limit
from stallscope.timeline.state import State

HOST_BOUND = State.HOST_WORK.value

_SATURATED = 0.7


def saturated(on_cpu: float, on_gpu: float | None, *, accelerated: bool) -> Limit | None:
    """From the shares of the busy time in which the engine's thread ran, and kernels did."""
    if on_gpu is not None and on_gpu >= _SATURATED:
        return Limit("gpu", f"kernels ran {on_gpu:.0%} of the busy time")
    if on_cpu < _SATURATED:
        return None
    if on_gpu is not None:
        ran = f"the engine's thread ran {on_cpu:.0%} of the busy time"
        return Limit(HOST_BOUND, f"{ran}, kernels only {on_gpu:.0%}")
    return (
        None if accelerated else Limit("cpu", f"the engine computed {on_cpu:.0%} of the busy time")
    )
