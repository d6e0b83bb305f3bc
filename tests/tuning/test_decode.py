"""The decode kernel's addresses and bits, compiled for the CPU, against the layout in NumPy."""

import ctypes
import subprocess
from importlib.resources import files

import numpy as np
import pytest

from needs import require

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Reads a matrix as the kernel does, and puts each operand where `mma.m16n8k16` takes it to be.
READER = """
extern "C" void read_all(const u8* values, const u8* scales, int row_stride, int rows, int depth,
                         u16* weights, u8* exponents) {
  for (int place = 0; place < rows / TILE_ROWS; place++)
    for (int chunk = 0; chunk < depth / CHUNK; chunk++)
      for (int lane = 0; lane < 32; lane++)
        for (int step = 0; step < 4; step++) {
          const int tile = tile_at(place, rows / TILE_ROWS);
          const u8* own = values + tile * tile_value_bytes(depth);
          u32 a[4];
          unpack(((const u32*)(own + value_offset(depth, chunk, lane)))[step], a);
          for (int i = 0; i < 8; i++) {
            const int row = tile * 16 + lane / 4 + i / 2 % 2 * 8;
            const int at = row * depth + chunk * 64 + step * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2;
            const int scale = scale_offset(chunk, lane) + step / 2 * 2 + i / 2 % 2;
            weights[at] = a[i / 2] >> i % 2 * 16;
            if (scale < tile_scale_bytes(depth))
              exponents[at] = scales[tile_scales(tile, row_stride) + scale];
          }
        }
}
"""


def stored_values(codes):
    """As triton_kernels' HopperMXValueLayout: eight codes to a word, with their bits spread."""
    rows, depth = codes.shape
    split = codes.reshape(rows // 16, 2, 4, 2, depth // 64, 4, 2, 4, 2)
    words = split.transpose(0, 2, 4, 3, 7, 5, 8, 6, 1).reshape(-1, 2, 4).astype(np.uint16)
    # For each of a half word's four codes, the places of its bits from the lowest.
    places = np.array([[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [13, 10, 11, 14]])
    return ((words[..., None] >> np.arange(4) & 1) << places).sum(axis=(2, 3)).astype("<u2")


def stored_scales(exponents):
    """As its HopperMXScaleLayout for eight warps, after vLLM's padding."""
    padded = np.pad(exponents, ((0, -len(exponents) % 256), (0, -exponents.shape[1] % 4)))
    rows, groups = padded.shape
    split = padded.reshape(rows // 256, 2, 8, 2, 8, groups // 2, 2)
    return split.transpose(0, 2, 5, 1, 4, 6, 3).reshape(rows // 32, -1).copy()


@pytest.fixture(scope="module")
def read_all(tmp_path_factory):
    require("c++")
    source = (files("stallscope.tuning.families.decode") / "layout.h").read_text() + READER
    library = tmp_path_factory.mktemp("layout") / "layout.so"
    flags = "-D__device__= -D__constant__= -shared -fPIC -xc++ - -o"
    command = ["c++", *flags.split(), library]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(library)).read_all


@pytest.mark.parametrize(("rows", "depth"), [(16, 64), (320, 2880), (2880, 384), (384, 1472)])
def test_the_kernel_finds_each_weight_and_its_scale(read_all, rows, depth):
    draws = np.random.default_rng(0)
    codes = draws.integers(16, size=(rows, depth))
    exponents = draws.integers(256, size=(rows, depth // 32), dtype=np.uint8)
    values, scales = np.ascontiguousarray(stored_values(codes)), stored_scales(exponents)
    bits, found = np.full(codes.shape, 0xFFFF, np.uint16), np.zeros(codes.shape, np.uint8)
    read_all(values.ctypes, scales.ctypes, scales.shape[1], rows, depth, bits.ctypes, found.ctypes)
    weights = (bits.astype(np.uint32) << 16).view(np.float32).astype(float) * 2.0**126
    assert np.array_equal(weights, FP4[codes])
    assert np.array_equal(found, exponents.repeat(32, axis=1))
