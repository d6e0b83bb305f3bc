// Each block routes the whole batch for itself, which is quicker than to be told.
//
// A pair is a token and one of its choices: token * PER_TOKEN + rank. An item is an expert with up
// to eight of its pairs, the columns of one `mma`.

constexpr int MOST_PAIRS = 32 * PER_TOKEN, COLUMNS = 8;
constexpr u32 ALL_LANES = ~0u;

struct Routing {
  float gate[MOST_PAIRS];
  short choice[MOST_PAIRS];  // the pair's expert, or -1 for padding
  u32 tokens_of[EXPERTS];    // a bit for each
  short first_item[EXPERTS];
  short expert[MOST_PAIRS];          // of an item
  short pairs[MOST_PAIRS * COLUMNS];  // of an item, or -1
  int items;
};

// As in triton_kernels, logits compare by their bits, and a tie goes to the lower expert.
__device__ inline u32 key_of(u32 logit, int expert) {
  return (logit ^ (logit & 0x8000 ? 0xFFFF : 0x8000)) << 16 | (0xFFFF - expert);
}

__device__ inline float logit_of(u32 key) {
  return __uint_as_float((key >> 31 ? key ^ 0x80000000 : ~key) & 0xFFFF0000);
}

// By one warp: the best experts, and the softmax over them.
__device__ inline void choose(Routing& r, int token, const u16* logits, const u8* padding, int lane) {
  constexpr int EACH = (EXPERTS + 31) / 32;
  const bool padded = padding && padding[token];
  u32 keys[EACH], own = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int expert = 32 * i + lane;
    keys[i] = expert < EXPERTS ? key_of(logits[token * EXPERTS + expert], expert) : 0;
  }
  float top, total = 0;
#pragma unroll
  for (int rank = 0; rank < PER_TOKEN; rank++) {
    u32 best = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) best = max(best, keys[i]);
    best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
    for (int i = 0; i < EACH; i++) keys[i] = keys[i] == best ? 0 : keys[i];
    if (rank == 0) top = logit_of(best);
    if (rank == lane) own = best;
    total += __expf(logit_of(best) - top);
  }
  if (lane < PER_TOKEN) {
    const int expert = 0xFFFF - (own & 0xFFFF), pair = token * PER_TOKEN + lane;
    r.gate[pair] = __fdividef(__expf(logit_of(own) - top), total);
    r.choice[pair] = padded ? -1 : expert;
    if (!padded) atomicOr(r.tokens_of + expert, 1u << token);
  }
}

// By one warp.
__device__ inline void list_items(Routing& r, int lane) {
  int items = 0;
#pragma unroll
  for (int expert = lane; expert < (EXPERTS + 31) / 32 * 32; expert += 32) {
    const int count = expert < EXPERTS ? (__popc(r.tokens_of[expert]) + COLUMNS - 1) / COLUMNS : 0;
    int first = items;
#pragma unroll
    for (int i = 0; i < 32 / COLUMNS; i++) {
      const u32 lanes = __ballot_sync(ALL_LANES, count > i);
      first += __popc(lanes & ((1u << lane) - 1));
      items += __popc(lanes);
    }
    if (count) r.first_item[expert] = first;
#pragma unroll
    for (int i = 0; i < 32 / COLUMNS; i++)
      if (i < count) r.expert[first + i] = expert;
  }
  if (lane == 0) r.items = items;
}

template <int THREADS>
__device__ inline void reset(Routing& r, int tokens) {
#pragma unroll 1
  for (int i = threadIdx.x; i < EXPERTS; i += THREADS) r.tokens_of[i] = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * PER_TOKEN * COLUMNS; i += THREADS) r.pairs[i] = -1;
}

// In a small batch a token has the same column in every item, so its inputs need not wait for the routing.
__device__ inline bool is_small(int tokens) { return tokens <= COLUMNS; }

template <int THREADS>
__device__ inline void list_pairs(Routing& r, int tokens) {
#pragma unroll 1
  for (int pair = threadIdx.x; pair < tokens * PER_TOKEN; pair += THREADS)
    if (const int expert = r.choice[pair], token = pair / PER_TOKEN; expert >= 0) {
      const int place = is_small(tokens) ? token : __popc(r.tokens_of[expert] & ((1u << token) - 1));
      r.pairs[r.first_item[expert] * COLUMNS + place] = pair;
    }
}
