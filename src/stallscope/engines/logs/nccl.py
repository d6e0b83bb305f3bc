"""The slowest transport between GPUs that NCCL logs."""

import re

from stallscope.engines.logs.start import Start

_CHANNEL = re.compile(r" via (P2P|SHM|NET/Socket|NET)\b")
# From the fastest to the slowest.
_TRANSPORTS = {"P2P": "p2p", "NET": "network", "SHM": "shared-memory", "NET/Socket": "sockets"}


def note_nccl(start: Start, text: str) -> None:
    """`Using network Socket` proves nothing: NCCL says so where no channel uses the network."""
    if "NCCL INFO Channel" not in text or not (found := _CHANNEL.search(text)):
        return
    order, transport = list(_TRANSPORTS.values()), _TRANSPORTS[found[1]]
    known = start.settings.get("nccl_transport")
    if known is None or order.index(transport) > order.index(known.in_effect):
        start.uses("nccl_transport", transport, slow=transport == "sockets")
