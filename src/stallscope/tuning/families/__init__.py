"""The kernels that can be tuned. Each imports its engine only in the engine's process."""

from stallscope.errors import InputError
from stallscope.tuning.families.family import Family
from stallscope.tuning.families.fused_moe import FusedMoe
from stallscope.tuning.families.matmul_ogs import MatmulOgs

FAMILIES: tuple[Family, ...] = (MatmulOgs(), FusedMoe())
NAMES = " and ".join(family.name for family in FAMILIES)


def family_named(name: str) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise InputError(f"the kernel {name!r:.60} is not known; {NAMES} are")
