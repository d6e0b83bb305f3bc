// The instructions that C++ has no words for. NVRTC comes without CUDA's headers.

__device__ inline u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Keeps a value in its register, where the compiler would work it out again in each round of a loop.
__device__ inline u32 kept(u32 value) { return __shfl_sync(~0u, value, threadIdx.x); }

__device__ inline void prefetch(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

__device__ inline uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

// Programmatic dependent launch: a kernel may start early, and must not touch memory before it has waited.
__device__ inline void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct Barrier {
  u64 state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory");
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)), "r"(bytes) : "memory");
  }

  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
        ::"r"(address(this)), "r"(parity) : "memory");
  }
};

// Puts this thread's view of shared memory before the copies that it starts next.
__device__ inline void fence_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void copy(void* to, const void* from, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address(to)), "l"(from), "r"(bytes), "r"(address(&landed)) : "memory");
}

// For what is read once, and should push nothing else out of L2.
__device__ inline void copy_once(void* to, const void* from, int bytes, Barrier& landed) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }"
      ::"r"(address(to)), "l"(from), "r"(bytes), "r"(address(&landed)) : "memory");
}

__device__ inline float4 mma(const u32* a, const u32* b, float4 c) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  return c;
}

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline u32 to_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// These pass words between blocks that are running.
__device__ inline void publish(u32* to, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ inline uint2 peek(const u32* from) {
  uint2 words;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(from) : "memory");
  return words;
}

__device__ inline void peek_four(const u32* from, u32* words) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from) : "memory");
}

// As `__syncthreads`, for a block's first threads.
template <int THREADS>
__device__ inline void sync_threads() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// By one thread of each. Together they add 2^31, so the last one flips the top bit, and nothing needs a reset.
__device__ inline void wait_for_all_blocks(u32* counter) {
  u32 before, now;
  const u32 share = blockIdx.x ? 1 : 0x80000000 - (gridDim.x - 1);
  asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
  while (int(before ^ now) >= 0);
}
