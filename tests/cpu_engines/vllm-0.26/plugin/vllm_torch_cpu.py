"""Run the PyPI (CUDA) vLLM wheel on a CPU, for tests. Causal decoder attention only."""

import os
import sys
from itertools import pairwise


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def register():
    import torch
    from vllm import _custom_ops as ops

    def slot_mapping(starts, positions, block_table, out, block_size):
        starts = starts.tolist()
        for i, (a, b) in enumerate(pairwise(starts)):
            p = positions[a:b]
            out[a:b] = block_table[i][p // block_size].long() * block_size + p % block_size

    def store(key, value, key_cache, value_cache, slots, *_, **__):
        size = key_cache.shape[2]
        block, offset = slots // size, slots % size
        key_cache[block, :, offset] = key[: len(slots)]
        value_cache[block, :, offset] = value[: len(slots)]

    def attend(
        query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
    ):
        starts, size = query_start_loc.tolist(), key_cache.shape[2]
        for i, (a, b, n) in enumerate(zip(starts, starts[1:], seq_lens.tolist(), strict=False)):
            blocks = block_table[i, : -(-n // size)]
            k, v = (
                c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n]
                for c in (key_cache, value_cache)
            )
            mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a)) if b - a > 1 else None
            o = torch.nn.functional.scaled_dot_product_attention(
                query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
            )
            output[a:b] = o[0].transpose(0, 1)

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.silu_and_mul = None  # looked up, never called with custom_ops=none
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
    print(f"vllm_torch_cpu: general plugin loaded in pid {os.getpid()}", file=sys.stderr)
