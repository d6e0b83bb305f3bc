"""The peaks that makers state for their accelerators. Operations are dense, not sparse."""

import re

import msgspec

# GB/s in one direction, over 16 lanes.
_PCIE3, _PCIE4, _PCIE5 = 15.75, 31.5, 63.0
_FILLERS = frozenset(
    {"nvidia", "tesla", "geforce", "amd", "instinct", "radeon", "generation", "edition", "oam"}
)


class DevicePeaks(msgspec.Struct, frozen=True):
    """`flops_per_s` is for 16-bit inputs summed in 32 bits. Links count one direction.

    `link_bytes_per_s` is to all peers together, and unknown for a card that may have a bridge.
    """

    name: str
    bytes_per_s: float
    flops_per_s: float
    flops_8bit_per_s: float
    flops_4bit_per_s: float
    link_bytes_per_s: float | None
    host_link_bytes_per_s: float | None

    def flops_at(self, bits: int) -> float:
        return {4: self.flops_4bit_per_s, 8: self.flops_8bit_per_s}.get(bits, self.flops_per_s)


# Names with `|` between them; GB/s; TFLOP/s at 16, 8 and 4 bits; GB/s to peers and to the host.
_TABLE: tuple[tuple[str, float, tuple[float, ...], float | None, float | None], ...] = (
    ("V100 SXM2|V100 SXM2 16GB|V100 SXM2 32GB", 900, (125,), 150, _PCIE3),
    ("V100 DGXS|V100 DGXS 16GB|V100 DGXS 32GB", 900, (125,), 100, _PCIE3),
    ("V100 PCIe|V100 PCIe 16GB|V100 PCIe 32GB", 900, (112,), _PCIE3, _PCIE3),
    ("V100S|V100S PCIe 32GB", 1134, (130,), _PCIE3, _PCIE3),
    ("T4", 320, (65, 130), _PCIE3, _PCIE3),
    ("A10", 600, (125, 250), _PCIE4, _PCIE4),
    ("A10G", 600, (70, 140), _PCIE4, _PCIE4),
    ("A30", 933, (165, 330), None, _PCIE4),
    ("A40", 696, (149.7, 299.3), None, _PCIE4),
    ("A100 SXM4 40GB|A100 SXM 40GB", 1555, (312, 624), 300, _PCIE4),
    ("A100 SXM4 80GB|A100 SXM 80GB", 2039, (312, 624), 300, _PCIE4),
    ("A100 PCIe 40GB", 1555, (312, 624), None, _PCIE4),
    ("A100 PCIe 80GB", 1935, (312, 624), None, _PCIE4),
    ("A800 SXM4 80GB", 2039, (312, 624), 200, _PCIE4),
    ("L4", 300, (121, 242), _PCIE4, _PCIE4),
    ("L20", 864, (119.5, 239), _PCIE4, _PCIE4),
    ("L40", 864, (181, 362), _PCIE4, _PCIE4),
    ("L40S", 864, (362, 733), _PCIE4, _PCIE4),
    ("H100 SXM|H100 80GB HBM3|H100 SXM5|H100 SXM5 80GB", 3350, (989.4, 1979), 450, _PCIE5),
    ("H100 PCIe", 2039, (756, 1513), None, _PCIE5),
    ("H100 NVL", 3938, (835, 1671), None, _PCIE5),
    ("H800|H800 SXM", 3350, (989.4, 1979), 200, _PCIE5),
    ("H20", 4000, (148, 296), 450, _PCIE5),
    ("H200|H200 SXM", 4800, (989.4, 1979), 450, _PCIE5),
    ("H200 NVL", 4800, (835, 1671), None, _PCIE5),
    ("GH200 480GB|GH200 120GB|GH200 96GB", 4000, (989.4, 1979), None, 450),
    ("GH200 144G HBM3e", 4900, (989.4, 1979), None, 450),
    ("B200", 8000, (2250, 4500, 9000), 900, _PCIE5),
    ("GB200", 8000, (2500, 5000, 10000), 900, None),
    ("RTX A5000", 768, (111.1, 222.2), None, _PCIE4),
    ("RTX A6000", 768, (154.8, 309.7), None, _PCIE4),
    ("RTX 6000 Ada", 960, (364.2, 728.5), _PCIE4, _PCIE4),
    ("RTX PRO 6000 Blackwell Workstation", 1792, (503.8, 1007.6, 2015.2), _PCIE5, _PCIE5),
    ("RTX 2080 Ti", 616, (53.8, 215.2), None, _PCIE3),
    ("RTX 3080 Ti", 912, (68.2, 272.8), _PCIE4, _PCIE4),
    ("RTX 3090", 936, (71, 284), None, _PCIE4),
    ("RTX 3090 Ti", 1008, (80, 320), None, _PCIE4),
    ("RTX 4070 Ti", 504, (80.2, 320.7), _PCIE4, _PCIE4),
    ("RTX 4070 Ti SUPER", 672, (88.2, 353), _PCIE4, _PCIE4),
    ("RTX 4080", 716.8, (97.5, 389.9), _PCIE4, _PCIE4),
    ("RTX 4080 SUPER", 736, (104.4, 418), _PCIE4, _PCIE4),
    ("RTX 4090", 1008, (165.2, 660.6), _PCIE4, _PCIE4),
    ("RTX 5070", 672, (61.7, 246.9, 493.9), _PCIE5, _PCIE5),
    ("RTX 5070 Ti", 896, (87.9, 351.5, 703), _PCIE5, _PCIE5),
    ("RTX 5080", 960, (112.6, 450.2, 900.4), _PCIE5, _PCIE5),
    ("RTX 5090", 1792, (209.5, 838, 1676), _PCIE5, _PCIE5),
    ("MI100", 1228.8, (184.6,), None, _PCIE4),
    ("MI210", 1638.4, (181,), None, _PCIE4),
    ("MI300X", 5300, (1307.4, 2614.9), 448, _PCIE5),
    ("MI325X", 6000, (1307.4, 2614.9), 448, _PCIE5),
    ("MI355X", 8000, (2516.6, 5033.2, 10066.3), 537.6, _PCIE5),
    ("RX 7900 XTX", 960, (122.8,), _PCIE4, _PCIE4),
)


def find_device(name: str) -> DevicePeaks | None:
    """Every word counts: a laptop's chip or a MIG slice is not the card that it is named after."""
    return _BY_WORDS.get(_words(name))


def similar_devices(name: str) -> list[str]:
    """The devices whose names have all the words of `name`."""
    asked = _words(name)
    return list(dict.fromkeys(peaks.name for words, peaks in _BY_WORDS.items() if asked <= words))


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", name.lower())) - _FILLERS


def _peaks(
    names: str, gbs: float, tflops: tuple[float, ...], link: float | None, host: float | None
) -> DevicePeaks:
    # A device without a narrower type computes in the next wider one.
    at_16, at_8, at_4 = (tflops[min(i, len(tflops) - 1)] * 1e12 for i in range(3))
    name = names.partition("|")[0]
    return DevicePeaks(name, gbs * 1e9, at_16, at_8, at_4, link and link * 1e9, host and host * 1e9)


_BY_WORDS = {_words(name): _peaks(*row) for row in _TABLE for name in row[0].split("|")}
