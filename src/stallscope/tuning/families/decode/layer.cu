// A whole layer of gpt-oss's experts for up to 32 tokens, in one launch of a block for each SM.
// It is compiled after the three headers, with EXPERTS, PER_TOKEN, HIDDEN, INNER, WARPS,
// EPILOGUE_WARPS, STAGES and BLOCKS.
//
// The tiles of all items are dealt out evenly, and flow through a ring in shared memory. WARPS warps
// each multiply some chunks of a tile. An epilogue warp adds up their sums, and refills the stage.
// The ring runs on from the up projection into the down, with no barrier between them: blocks pass
// their results through scratch memory, inverted, so that zero means that a word has not come.

struct Matrix {
  const u8 *values, *scales;
  const float* bias;
  u32 scale_expert_stride, scale_row_stride;
};

struct Arguments {
  Matrix up, down;
  const u32* x;
  const u16* logits;
  const u8* padding;  // may be null
  u32* out;
  u32* inner;    // [pair][INNER / 2]
  u32* results;  // [pair][HIDDEN]
  u32* counter;
  int tokens;
};

// Without the warp that clears the scratch memory.
constexpr int THREADS = 32 * (WARPS + EPILOGUE_WARPS);
constexpr int DEEPEST = HIDDEN > INNER ? HIDDEN : INNER;
constexpr float ALPHA = 1.702f, LIMIT = 7.f;
// Weights unpack 2^126 too small. Inputs grow by 2^64 so that no sum underflows, and results by the rest.
constexpr u32 INPUT_FACTOR = 0x5F805F80;
constexpr float RESULT_FACTOR = 0x1p62f;

static_assert(EPILOGUE_WARPS > 0, "the ring would never be refilled");
static_assert(STAGES >= EPILOGUE_WARPS, "an epilogue warp could take an earlier round of a stage for its own");
static_assert(HIDDEN % CHUNK == 0 && INNER % CHUNK == 0, "tiles are whole");

struct alignas(128) Stage {
  u8 values[tile_value_bytes(DEEPEST)], scales[tile_scale_bytes(DEEPEST)];
  float bias[TILE_ROWS];
  Barrier landed, multiplied;
};

extern __shared__ Stage ring[];
__shared__ Routing routing;
__shared__ Barrier cleared;

// Where a pair's row of `inner` has one of a tile's four words, so that a reader's words are adjacent.
__device__ inline int inner_word(int tile, int word) { return tile / 8 * 32 + word * 8 + tile % 8; }

// This block's tiles of one projection. Its turns in the ring count on from `first_turn`.
template <bool UP>
struct Share {
  static constexpr int DEPTH = UP ? HIDDEN : INNER, TILES = (UP ? 2 * INNER : HIDDEN) / TILE_ROWS;
  static constexpr int CHUNKS = DEPTH / CHUNK, EACH = (CHUNKS + WARPS - 1) / WARPS;
  u32 first, count, first_turn;

  __device__ Share(u32 turn) : first_turn(turn) {
    const u32 all = routing.items * TILES;
    first = all * blockIdx.x / BLOCKS;
    count = all * (blockIdx.x + 1) / BLOCKS - first;
  }
  __device__ u32 item(u32 n) const { return (first + n) / TILES; }
  __device__ u32 tile(u32 n) const { return tile_at((first + n) % TILES, TILES); }
  __device__ u32 stage(u32 n) const { return (first_turn + n) % STAGES; }
  __device__ u32 parity(u32 n) const { return (first_turn + n) / STAGES % 2; }

  __device__ void fetch(const Matrix& m, u32 n) const {
    constexpr int VALUES = tile_value_bytes(DEPTH), SCALES = tile_scale_bytes(DEPTH), BIAS = sizeof(Stage::bias);
    const u32 expert = routing.expert[item(n)];
    const u64 index = expert * TILES + tile(n);
    Stage& to = ring[stage(n)];
    Barrier& barrier = to.landed;
    barrier.arrive_and_expect(VALUES + SCALES + BIAS);
    copy_once(to.values, m.values + index * VALUES, VALUES, barrier);
    copy(to.scales, m.scales + (expert * m.scale_expert_stride + tile_scales(tile(n), m.scale_row_stride)), SCALES, barrier);
    copy(to.bias, m.bias + index * TILE_ROWS, BIAS, barrier);
  }
};

struct Work {
  Share<true> up;
  Share<false> down;

  __device__ Work() : up(0), down(up.count) {}
  __device__ void fetch(const Arguments& a, u32 turn) const {
    if (turn < up.count) up.fetch(a.up, turn);
    else if (turn - up.count < down.count) down.fetch(a.down, turn - up.count);
  }
};

// Scales go on the sums of 32 weights, which takes half the instructions of scaling the weights.
__device__ inline void add_chunk(float4& total, uint4 values, u32 scales, const u32* inputs) {
  const u32 words[4] = {values.x, values.y, values.z, values.w};
  const float factors[4] = {fabsf(__uint_as_float(scales << 23)), fabsf(__uint_as_float((scales & 0xFF00) << 15)),
                            __uint_as_float((scales & 0xFF0000) << 7), __uint_as_float(scales >> 24 << 23)};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float4 sum = {};
#pragma unroll
    for (int step = 2 * half; step < 2 * half + 2; step++) {
      u32 weights[4];
      unpack(words[step], weights);
      sum = mma(weights, inputs + 2 * step, sum);
    }
    total.x += sum.x * factors[2 * half], total.y += sum.y * factors[2 * half];
    total.z += sum.z * factors[2 * half + 1], total.w += sum.w * factors[2 * half + 1];
  }
}

// A warp's chunks of an item's inputs, which it keeps in registers. A lane has words of one column.
template <bool UP>
struct Inputs {
  static constexpr int EACH = Share<UP>::EACH;
  u32 words[EACH][8];
  int warp, lane;

  __device__ Inputs(int warp, int lane) : warp(warp), lane(lane) {}
  __device__ bool has(int i) const { return (i + 1) * WARPS <= Share<UP>::CHUNKS || warp + i * WARPS < Share<UP>::CHUNKS; }

  // A negative row gives zeros.
  __device__ void load(const u32* rows, int row) {
    const u32* from = rows + row * (Share<UP>::DEPTH / 2) + warp * CHUNK / 2 + lane % 4;
#pragma unroll
    for (int i = 0; i < EACH; i++)
#pragma unroll
      for (int k = 0; k < 8; k++) words[i][k] = has(i) && row >= 0 ? from[i * WARPS * CHUNK / 2 + 4 * k] : 0;
  }

  __device__ void wait_for(const u32* inner, int pair) {
    const u32* from = inner + pair * (INNER / 2) + inner_word(warp * 8, lane % 4);
    u32 least;
    do {
#pragma unroll
      for (int i = 0; i < EACH; i++)
#pragma unroll
        for (int k = 0; k < 8; k += 4)
          if (has(i) && pair >= 0) peek_four(from + i * WARPS * CHUNK / 2 + k, words[i] + k);
          else words[i][k] = words[i][k + 1] = words[i][k + 2] = words[i][k + 3] = ~0u;
      least = ~0u;
      change([&](u32 word) { return least = min(least, word), ~word; });
    } while (__any_sync(ALL_LANES, !least));
  }

  template <class Function>
  __device__ void change(Function changed) {
#pragma unroll
    for (int i = 0; i < EACH; i++)
#pragma unroll
      for (int k = 0; k < 8; k++) words[i][k] = changed(words[i][k]);
  }
};

// A warp leaves its sums where its first chunk was.
template <bool UP>
__device__ inline void multiply(const Arguments& a, const Share<UP>& share, Inputs<UP> inputs) {
  constexpr int DEPTH = Share<UP>::DEPTH, EACH = Share<UP>::EACH;
  const int warp = inputs.warp, lane = inputs.lane;
  const u32 values = kept(value_offset(DEPTH, warp, lane)), scales = kept(scale_offset(warp, lane));
  u32 place = share.stage(0) * sizeof(Stage), parity = share.parity(0);
#pragma unroll 1
  for (u32 n = 0; n < share.count;) {
    const int item = share.item(n), pair = routing.pairs[item * COLUMNS + lane / 4];
    const bool loaded = UP && is_small(a.tokens);
    if constexpr (!UP) inputs.wait_for(a.inner, pair);
    else if (!loaded) inputs.load(a.x, pair < 0 ? pair : pair / PER_TOKEN);
    if (!loaded || n == 0) inputs.change([](u32 word) { return multiply_pairs(word, INPUT_FACTOR); });
    const u32 end = kept(min(share.count, (item + 1) * Share<UP>::TILES - share.first));
#pragma unroll 1
    for (; n < end; n++) {
      Stage& stage = *(Stage*)((u8*)ring + place);
      float4 total = {};
      stage.landed.wait(parity);
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (inputs.has(i))
          add_chunk(total, *(uint4*)(stage.values + values + value_offset(DEPTH, i * WARPS, 0)),
                    *(u32*)(stage.scales + scales + scale_offset(i * WARPS, 0)), inputs.words[i]);
      if (inputs.has(0)) *(float4*)(stage.values + values) = total;
      stage.multiplied.arrive();
      if ((place += sizeof(Stage)) == STAGES * sizeof(Stage)) place = 0, parity ^= 1;
    }
  }
}

__device__ inline float swiglu(float gate, float linear) {
  gate = fminf(gate, LIMIT);
  return __fdividef(gate, 1.f + __expf(-ALPHA * gate)) * (fminf(fmaxf(linear, -LIMIT), LIMIT) + 1.f);
}

// Only a NaN has all bits set. `to_pair` gives none such.
__device__ inline u32 encoded(float result) { return max(~__float_as_uint(result), 1u); }

// The epilogue warps take the ring's turns in order. A lane has rows `lane / 4` and eight below it, for two columns.
template <bool UP>
__device__ inline void epilogue(const Arguments& a, const Work& work, const Share<UP>& share, int own, int lane) {
  constexpr int DEPTH = Share<UP>::DEPTH, SUMS = Share<UP>::CHUNKS < WARPS ? Share<UP>::CHUNKS : WARPS;
  const int row = lane / 4;
#pragma unroll 1
  for (u32 n = (own + EPILOGUE_WARPS - share.first_turn % EPILOGUE_WARPS) % EPILOGUE_WARPS; n < share.count; n += EPILOGUE_WARPS) {
    Stage& stage = ring[share.stage(n)];
    const int tile = share.tile(n);
    float upper[2] = {}, lower[2] = {};
    stage.multiplied.wait(share.parity(n));
    stage.landed.wait(share.parity(n));
#pragma unroll
    for (int warp = 0; warp < SUMS; warp++) {
      const float4 sum = *(const float4*)(stage.values + value_offset(DEPTH, warp, lane));
      upper[0] += sum.x, upper[1] += sum.y, lower[0] += sum.z, lower[1] += sum.w;
    }
    const float upper_bias = stage.bias[row], lower_bias = stage.bias[row + 8];
    fence_copies();
    __syncwarp();
    if (lane == 0) work.fetch(a, share.first_turn + n + STAGES);
    if (UP) cleared.wait(0);
#pragma unroll
    for (int column = 0; column < 2; column++) {
      const int pair = routing.pairs[share.item(n) * COLUMNS + lane % 4 * 2 + column];
      const float high = upper[column] * RESULT_FACTOR + upper_bias, low = lower[column] * RESULT_FACTOR + lower_bias;
      if constexpr (UP) {
        // Even rows are gates, and odd rows their linear halves.
        const float other = __shfl_xor_sync(ALL_LANES, row % 2 ? high : low, 4);
        const float value = swiglu(row % 2 ? other : high, row % 2 ? low : other);
        const u32 word = to_pair(value, __shfl_xor_sync(ALL_LANES, value, 8));
        if (pair >= 0 && row % 4 < 2) publish(a.inner + pair * (INNER / 2) + inner_word(tile, row % 2 * 2 + row / 4), ~word);
      } else if (pair >= 0) {
        u32* to = a.results + pair * HIDDEN + tile * TILE_ROWS + row;
        publish(to, encoded(high)), publish(to + 8, encoded(low));
      }
    }
  }
}

// Each result has one reader, which waits for it. The order of the sum is fixed.
__device__ inline void sum_experts(const Arguments& a, int warp, int lane) {
#pragma unroll 1
  for (int i = (warp * BLOCKS + blockIdx.x) * 32 + lane; i < a.tokens * HIDDEN / 2; i += BLOCKS * THREADS) {
    const int pair = i / (HIDDEN / 2) * PER_TOKEN;
    const u32* from = a.results + pair * HIDDEN + i % (HIDDEN / 2) * 2;
    float even = 0, odd = 0;
    if (routing.choice[pair] >= 0) {
      uint2 words[PER_TOKEN];
      for (bool missing = true; missing;) {
        missing = false;
#pragma unroll
        for (int rank = 0; rank < PER_TOKEN; rank++) words[rank] = peek(from + rank * HIDDEN);
#pragma unroll
        for (int rank = 0; rank < PER_TOKEN; rank++) missing |= !words[rank].x || !words[rank].y;
      }
#pragma unroll
      for (int rank = 0; rank < PER_TOKEN; rank++) {
        even += routing.gate[pair + rank] * __uint_as_float(~words[rank].x);
        odd += routing.gate[pair + rank] * __uint_as_float(~words[rank].y);
      }
    }
    a.out[i] = to_pair(even, odd);
  }
}

__device__ inline void fill_ring(const Arguments& a, int warp, int lane) {
  const Work work;
  if (warp == WARPS && lane == 0)
#pragma unroll 1
    for (int turn = 0; turn < STAGES; turn++) work.fetch(a, turn);
  __syncwarp();
}

// By a warp of its own, while the others route and wait for their first tile.
__device__ inline void clear_scratch(const Arguments& a, int lane) {
  const auto clear = [&](u32* words, int count) {
#pragma unroll 1
    for (int i = blockIdx.x * 32 + lane; i < count / 4; i += BLOCKS * 32) ((uint4*)words)[i] = {};
  };
  clear(a.inner, a.tokens * PER_TOKEN * INNER / 2), clear(a.results, a.tokens * PER_TOKEN * HIDDEN);
  __syncwarp();
  if (lane == 0) wait_for_all_blocks(a.counter), cleared.arrive();
}

// Blocks wait for each other, so the launch must be cooperative.
extern "C" __global__ __launch_bounds__(THREADS + 32, 1) void matmul_ogs_stallscope_decode(const __grid_constant__ Arguments a) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp == WARPS && lane < STAGES) {
    ring[lane].landed.init(1), ring[lane].multiplied.init(32 * WARPS);
    if (lane == 0) cleared.init(1);
    fence_copies();
  }
  if (threadIdx.x < THREADS) reset<THREADS>(routing, a.tokens);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp == THREADS / 32) return clear_scratch(a, lane);

  if (const int first = threadIdx.x * 16; first < a.tokens * EXPERTS) prefetch(a.logits + first);
  // A load that follows the first tiles' copies would wait until they have all landed.
  Inputs<true> x(warp, lane);
  if (warp < WARPS && is_small(a.tokens)) x.load(a.x, lane / 4 < a.tokens ? lane / 4 : -1);
#pragma unroll 1
  for (int token = THREADS / 32 - 1 - warp; token < a.tokens; token += THREADS / 32)
    choose(routing, token, a.logits, a.padding, lane);
  sync_threads<THREADS>();
  if (warp == WARPS) list_items(routing, lane);
  sync_threads<THREADS>();
  list_pairs<THREADS>(routing, a.tokens);
  sync_threads<THREADS>();
  fill_ring(a, warp, lane);

  const Work work;
  if (warp < WARPS) multiply(a, work.up, x);
  else epilogue(a, work, work.up, warp - WARPS, lane);
  cleared.wait(0);
  if (warp < WARPS) multiply(a, work.down, Inputs<false>(warp, lane));
  else epilogue(a, work, work.down, warp - WARPS, lane);
  sum_experts(a, warp, lane);
}
