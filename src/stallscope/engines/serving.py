"""Which weights a server runs, and the settings that change the bytes of its steps."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stallscope.run.model import KV_BYTES


@dataclass(frozen=True)
class Invocation:
    """How the server's process was started. It may hold secrets, and is never stored."""

    arguments: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class ServedModel:
    """`model` is a path on the server or a hub name. A None field follows the checkpoint."""

    model: str
    float_bytes: int | None = None
    kv_element_bytes: float | None = None
    # Whether the engine quantises plain weights on loading, and whether to FP8.
    quantised: bool = False
    to_fp8: bool = False
    tensor_parallel: int = 1
    # It drafts tokens without a second model, so only its prefills are plain forward passes.
    speculates: bool = False


def served_with(
    model: str | None,
    *,
    dtype: str | None,
    kv: str,
    quantisation: str,
    tensor: str,
    speculates: bool,
) -> ServedModel | None:
    """From the options that vLLM and SGLang share. None if a value is not understood."""
    kv = re.sub(r"^fp8_e\dm\d$", "fp8", "bfloat16" if kv == "bf16" else kv)
    # A quantised type has its bits in its name, as int4 or k8v4 do. The fewest keep a floor true.
    bits = min(map(int, re.findall(r"(?<!\d)[2-8](?!\d)", kv)), default=0)
    kv_bytes = KV_BYTES.get(kv, bits / 8)
    if not (model and (kv_bytes or kv == "auto") and re.fullmatch(r"[1-9]\d{0,3}", tensor)):
        return None
    return ServedModel(
        model=model,
        # By default they cast float32 weights to 16 bits.
        float_bytes=4 if dtype in ("float", "float32") else 2,
        kv_element_bytes=kv_bytes or None,
        quantised=quantisation != "None",
        to_fp8=quantisation.startswith("fp8"),
        tensor_parallel=int(tensor),
        speculates=speculates,
    )
