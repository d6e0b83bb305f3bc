"""The only words that are stored from a log. Any other becomes `other`."""

import re

from stallscope.engines.logs.start import Start

OTHER = "other"

_ATTENTION_BACKENDS = (
    "aiter ascend cpu_attn cutlass_mla fa3 fa4 flash_attn flash_attn_mla flashinfer "
    "flashinfer_mla flashmla flashmla_sparse flex_attention intel_amx nsa rocm_aiter_fa "
    "rocm_aiter_mla rocm_attn torch_native torch_sdpa tree_attn triton triton_attn triton_mla "
    "trtllm_mha trtllm_mla xformers"
)
_CHANNEL = re.compile(r" via (P2P|SHM|NET/Socket|NET)\b")
# From the fastest to the slowest.
_TRANSPORTS = {"P2P": "p2p", "NET": "network", "SHM": "shared-memory", "NET/Socket": "sockets"}


def attention_backend(name: str) -> str:
    name = name.lower().removesuffix("_vllm_v1").replace(" ", "_")
    return name if name in _ATTENTION_BACKENDS.split() else OTHER


def note_nccl(start: Start, text: str) -> None:
    """`Using network Socket` proves nothing: NCCL says so where no channel uses the network."""
    if "NCCL INFO Channel" not in text or not (found := _CHANNEL.search(text)):
        return
    order, transport = list(_TRANSPORTS.values()), _TRANSPORTS[found[1]]
    known = start.settings.get("nccl_transport")
    if known is None or order.index(transport) > order.index(known.in_effect):
        start.uses("nccl_transport", transport, slow=transport == "sockets")
