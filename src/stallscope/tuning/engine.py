"""What the engine's process knows of itself. The worker and the server must agree on it."""

from enum import Enum
from typing import Any

from stallscope.errors import InputError
from stallscope.run.tuning import Shape, Target

_TUNED_BACKENDS = ("auto", "triton")


def this_target(kernel: str, shape: Shape) -> Target:
    import torch
    import triton
    import vllm
    from vllm.platforms import current_platform

    versions = {"vllm": vllm.__version__, "triton": triton.__version__}
    device = current_platform.get_device_name(torch.cuda.current_device())
    return Target(kernel, device, versions, shape)


def require_backend(name: str) -> None:
    """`name` is that of vLLM's `--moe-backend`."""
    if name.lower() not in _TUNED_BACKENDS:
        raise InputError(
            f"this server runs its experts on the back end {name!r:.40}, and only triton is "
            "tuned; use --moe-backend triton"
        )


def backends_of(model: Any) -> str:
    """Those that vLLM chose for the experts. Each kind of weights has its own attribute."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    names = {
        value.name.lower()
        for method in methods
        if hasattr(method, "moe")
        for name, value in vars(method).items()
        if name.endswith("_backend") and isinstance(value, Enum)
    }
    return " and ".join(sorted(names))
