// Where triton_kernels keeps an expert's MXFP4 weights on Hopper. Plain C++, for a test on a CPU.
//
// A tile is 16 rows, and a chunk is 64 weights of each. A tile's values are contiguous, and hold
// 16 bytes for each chunk and lane: the A operands of four `mma.m16n8k16`, a word for each.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

constexpr int TILE_ROWS = 16, CHUNK = 64;

__device__ constexpr int tile_value_bytes(int depth) { return TILE_ROWS * depth / 2; }

__device__ inline int value_offset(int depth, int chunk, int lane) {
  return lane / 8 * 2 * depth + chunk * 128 + lane % 8 * 16;
}

// Tiles that are eight apart share a row of scales, in turns of 32 bytes.
__device__ inline u32 tile_scales(u32 tile, u32 row_stride) {
  return (tile / 16 * 8 + tile % 8) * row_stride + tile / 8 % 2 * 32;
}

__device__ constexpr int tile_scale_bytes(int depth) { return depth - 32; }

// Of four bytes: rows `lane / 4` and eight below it, for the chunk's first half and its second.
__device__ inline int scale_offset(int chunk, int lane) { return chunk * 64 + lane / 4 * 4; }

// An order in which those two follow each other, so that the second finds its scales in L2.
__device__ inline u32 tile_at(u32 place, u32 tiles) {
  return (place | 15) < tiles ? place / 16 * 16 + place % 2 * 8 + place % 16 / 2 : place;
}

// Not const, so that it stays a multiplication: the unit for shifts and masks is the busier one.
__constant__ u32 SIXTEEN = 16;

// Four pairs of bfloat16, each 2^-126 times its FP4 value.
__device__ inline void unpack(u32 word, u32* a) {
  a[0] = word & 0x81C081C0;
  a[1] = word << 3 & 0x81C081C0;
  a[2] = word << 6 & 0x81C081C0;
  a[3] = (word << 1 & 0x80008000) | ((word >> 7) * SIXTEEN & 0x01800180) | (word >> 7 & 0x00400040);
}
