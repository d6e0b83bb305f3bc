// out = x * weights^T + bias in bfloat16, for up to 16 tokens. It is compiled after layout.h and
// hopper.h, with ROWS, DEPTH and WARPS.
//
// A tile is eight rows of weights, and the warps of a block split its depth. So all SMs read at once,
// and the partial sums need no second launch, as those of cuBLAS's split K do.

struct Arguments {
  const uint4 *x, *weights;
  const u16* bias;  // may be null
  u16* out;
  int tokens;
};

// A vector is 8 values. The four lanes of a row read one each in a step.
constexpr int VECTORS = DEPTH / 8, STEPS = VECTORS / 4, EACH = (STEPS + WARPS - 1) / WARPS;

static_assert(DEPTH % 32 == 0 && ROWS % 8 == 0 && WARPS >= 4, "tiles are whole");

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void gemm_stallscope_decode(const __grid_constant__ Arguments a) {
  __shared__ float4 sums[2][WARPS][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4;
  const int first = row * VECTORS + warp * EACH * 4 + lane % 4;
  const auto has = [&](int i) { return STEPS % WARPS == 0 || warp * EACH + i < STEPS; };
  wait_for_previous_kernel();
  start_next_kernel();

  const uint4* from = a.weights + first + blockIdx.x * 8 * VECTORS;
  uint4 weights[EACH], low[EACH], high[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) weights[i] = has(i) ? load_once(from + 4 * i) : uint4{};
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    low[i] = has(i) && row < a.tokens ? a.x[first + 4 * i] : uint4{};
    high[i] = has(i) && row + 8 < a.tokens ? a.x[first + 4 * i + 8 * VECTORS] : uint4{};
  }
  // Thread n writes sum n % 4 of lane n / 4.
  const int token = threadIdx.x / 16 + threadIdx.x % 4 / 2 * 8;
  const bool writes = threadIdx.x < 128 && token < a.tokens;
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < ROWS / 8; tile += gridDim.x, turn ^= 1) {
    const int column = tile * 8 + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    const u32 bias = writes && a.bias ? a.bias[column] : 0;
    float4 sum = {};
    from += gridDim.x * 8 * VECTORS;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      // The order of a sum's terms is free, so a lane's vector serves two `mma` as it is.
      const u32 x[8] = {low[i].x, high[i].x, low[i].y, high[i].y, low[i].z, high[i].z, low[i].w, high[i].w};
      const u32 w[4] = {weights[i].x, weights[i].y, weights[i].z, weights[i].w};
      sum = mma(x + 4, w + 2, mma(x, w, sum));
      if (has(i) && tile + gridDim.x < ROWS / 8) weights[i] = load_once(from + 4 * i);
    }
    sums[turn][warp][lane] = sum;
    __syncthreads();
    if (writes) {
      float result = 0;
#pragma unroll
      for (int i = 0; i < WARPS; i++) result += ((const float*)sums[turn][i])[threadIdx.x];
      a.out[token * ROWS + column] = to_pair(result + __uint_as_float(bias << 16), 0);
    }
  }
}
