"""The memory bandwidth of devices that logs name, beyond those whose other peaks are known too."""

import re

from stallscope.floors.devices import find_device, name_words

# Names, and GB/s as their makers state it, or the bus's width times its data rate. A name that
# several variants share has the lowest and the highest.
_TABLE = (
    "GTX 1060=160-192|GTX 1070=256|GTX 1080=320|GTX 1080 Ti=484|P40=346|P100 PCIE 16GB=732"
    "|RTX 2060=336|RTX 2060 SUPER=448|RTX 2070=448|RTX 2070 SUPER=448|RTX 2080=448|RTX 3050=168-224"
    "|RTX 3060=240-360|RTX 3060 Ti=448-608|RTX 3070=448|RTX 3070 Ti=608|RTX 3080=760-912"
    "|RTX 4060=272|RTX 4060 Ti=288|RTX 4070=480-504|RTX 4070 SUPER=504|RTX 4090 D=1008"
    "|RTX 5060=448|RTX 5060 Ti=448|RTX 5090 D=1792|RTX A2000=288|RTX A4000=448|RTX A4500=640"
    "|RTX 4000 Ada=360|RTX 5000 Ada=576|Quadro RTX 6000=672|Quadro RTX 8000=672"
    "|RX 6700 XT=384|RX 6800=512|RX 6800 XT=512|RX 6900 XT=512|RX 7600=288|RX 7600 XT=288"
    "|RX 7800 XT=624|RX 7900 XT=800|RX 9060 XT=320|RX 9070=640|RX 9070 XT=640|AI PRO R9700=640"
    "|8060S=256|Arc A770=512-560|Arc B580=456|Arc Pro B60=456"
    "|Apple M1=68|Apple M1 Pro=200|Apple M1 Max=400|Apple M2=100|Apple M2 Pro=200|Apple M2 Max=400"
    "|Apple M3=100|Apple M3 Pro=150|Apple M3 Max=300-400|Apple M4=120|Apple M4 Pro=273"
    "|Apple M4 Max=410-546"
)
_GBS = {
    name_words(name): [float(gbs) for gbs in figures.split("-")]
    for name, _, figures in (row.partition("=") for row in _TABLE.split("|"))
}


def bandwidth_of(name: str) -> tuple[float, float] | None:
    """The least and the most bytes a second that a device of this name reads."""
    if device := find_device(name):
        return device.bytes_per_s, device.bytes_per_s
    gbs = _GBS.get(name_words(re.sub(r"(?i)\b(?:intel|graphics)\b", "", name)))
    return (gbs[0] * 1e9, gbs[-1] * 1e9) if gbs else None
