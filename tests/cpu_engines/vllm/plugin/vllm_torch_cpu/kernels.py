"""The CPU kernels that the CUDA wheel lacks. Causal decoder attention, one new token a step.

`slots` maps a request's place in the batch to its row in the runner's per-request tables.
"""

import torch


def spans(slots, starts):
    """Each request's (place in the batch, table row, first token, end) in the flat batch."""
    starts = starts.tolist()
    return [(i, row, starts[i], starts[i + 1]) for i, row in enumerate(slots.tolist()) if row >= 0]


def copy_prompts(input_ids, _lookahead, slots, starts, tokens, prompt_len, computed):
    for _, row, a, b in spans(slots, starts):
        done = int(computed[row])
        if done < prompt_len[row]:
            input_ids[a:b] = tokens[row, done : done + b - a]


def number_tokens(slots, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for i, row, a, b in spans(slots, starts):
        done = int(computed[row])
        positions[a:b] = torch.arange(done, done + b - a)
        seq_lens[i] = done + b - a


def feed_back(input_ids, slots, last_sampled, starts, seq_lens, prompt_len, *_):
    batch = spans(slots, starts)
    for i, row, _, b in batch:
        if seq_lens[i] > prompt_len[row]:
            input_ids[b - 1] = int(last_sampled[row])
    return torch.tensor([b - 1 for *_, b in batch], dtype=torch.int64)


def record(
    slots, computed, last_sampled, counts, sampled, n_sampled, n_rejected, starts, tokens, lengths
):
    for i, row in enumerate(slots.tolist()):
        if row < 0:
            continue
        if n_sampled[i]:
            token = int(sampled[i, 0])
            last_sampled[row] = tokens[row, int(lengths[row])] = token
            lengths[row] += 1
            if counts is not None:
                counts[row, token] += 1
        computed[row] += (0 if starts is None else int(starts[i + 1] - starts[i])) - int(
            n_rejected[i]
        )


def gather_blocks(table, out, slots, n_blocks, _rows):
    for i, row in enumerate(slots.tolist()):
        if row >= 0:
            n = int(n_blocks[row])
            out[i, :n] = table[row, :n]


def locate(table, out, slots, starts, positions, block_size, enabled, padding):
    out.fill_(padding)
    for _, row, a, b in spans(slots, starts) if enabled else ():
        p = positions[a:b]
        out[a:b] = table[row][p // block_size].long() * block_size + p % block_size


def prompt_targets(n_tokens, starts, slots, computed, tokens):
    out = torch.zeros(n_tokens, dtype=torch.int64)
    for _, row, a, b in spans(slots, starts):
        following = tokens[row, int(computed[row]) + 1 :][: b - a]
        out[a : a + len(following)] = following
    return out


def sample(logits, slots, temperature, seeds, positions, apply_temperature, *_):
    chosen = logits.argmax(-1)
    for i, row in enumerate(slots.tolist()):
        if heat := float(temperature[row]):
            generator = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[i]))))
            odds = (logits[i].float() / (heat if apply_temperature else 1)).softmax(-1)
            chosen[i] = torch.multinomial(odds, 1, generator=generator)
    return chosen


def bias(
    logits,
    slots,
    positions,
    n_allowed,
    allowed,
    n_biased,
    biased,
    amounts,
    min_lens,
    n_stops,
    _restore,
    stops,
    _,
):
    for i, row in enumerate(slots.tolist()):
        if n := int(n_allowed[row]):
            barred = torch.ones_like(logits[i], dtype=torch.bool).index_fill_(
                0, allowed[row, :n].long(), False
            )
            logits[i, barred] = -torch.inf
        n = int(n_biased[row])
        logits[i, biased[row, :n].long()] += amounts[row, :n]
        if positions[i] + 1 < min_lens[row]:
            logits[i, stops[row, : int(n_stops[row])].long()] = -torch.inf


def store(key, value, key_cache, value_cache, places, *_, **__):
    size = key_cache.shape[2]
    block, offset = places // size, places % size
    key_cache[block, :, offset] = key[: len(places)]
    value_cache[block, :, offset] = value[: len(places)]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for i, (a, b, n) in enumerate(zip(starts, starts[1:], seq_lens.tolist(), strict=False)):
        blocks = block_table[i, : -(-n // size)]
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache)
        )
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a)) if b - a > 1 else None
        o = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = o[0].transpose(0, 1)


BY_NAME = {
    "prepare_prefill_inputs_cpu": copy_prompts,
    "prepare_pos_seq_lens_cpu": number_tokens,
    "combine_sampled_and_draft_tokens_cpu": feed_back,
    "post_update_cpu": record,
    "gather_block_table_cpu": gather_blocks,
    "compute_slot_mapping_cpu": locate,
    "get_prompt_logprobs_token_ids_cpu": prompt_targets,
    "gumbel_sample_cpu": sample,
    "apply_logit_bias_cpu": bias,
    "cpu_attn_get_scheduler_metadata": lambda **_: None,
    "cpu_attn_reshape_and_cache": store,
    "cpu_attention_with_kv_cache": attend,
}
