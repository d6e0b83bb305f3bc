"""Run the PyPI (CUDA) SGLang 1.0 wheel on a CPU, for tests. Dense text models only.

SGLang imports torchvision and its compiled kernels whatever the model. Here they are hollow:
every name in them exists, and calling a kernel raises.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

HOLLOW = {"sgl_kernel", "torchvision"}


def seeded_noise(seeds, positions, columns):
    """Repeatable 32-bit noise for requests with a `seed`; not the numbers that a GPU would draw."""
    import torch

    rows = [
        torch.randint(2**32, columns.shape, generator=torch.Generator().manual_seed(hash(key)))
        for key in zip(seeds.tolist(), positions.tolist(), strict=False)
    ]
    return torch.stack(rows).to(torch.uint32)


class Missing(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Missing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        if cls.__name__.startswith("torchvision."):
            return  # called on import, for results that only images need
        raise NotImplementedError(f"{cls.__name__} is not part of the CPU shim")


class HollowModule(ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{self.__name__}.{name}", (), {})


class HollowImporter:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in HOLLOW:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return HollowModule(spec.name)

    def exec_module(self, module):
        import torch

        torch.ops.sgl_kernel.murmur_hash32_cpu = SimpleNamespace(default=seeded_noise)


sys.meta_path.append(HollowImporter())
