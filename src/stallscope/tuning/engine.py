"""What the engine's process knows of itself. The worker and the server must agree on it."""

from stallscope.run.tuning import Shape, Target


def this_target(kernel: str, shape: Shape) -> Target:
    import torch
    import triton
    import vllm
    from vllm.platforms import current_platform

    versions = {"vllm": vllm.__version__, "triton": triton.__version__}
    device = current_platform.get_device_name(torch.cuda.current_device())
    return Target(kernel, device, versions, shape)
