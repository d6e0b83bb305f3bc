"""Faults in the engine's settings and in its traffic."""

from dataclasses import replace
from random import Random

from stallscope.lab import faults
from stallscope.lab.cases.loads import with_model, with_streams
from stallscope.lab.cases.setup import (
    GPU,
    LLAMA,
    MODEL,
    PROBED,
    SGLANG,
    VLLM,
    Kind,
    Setup,
    Variants,
)
from stallscope.lab.gpu_servers import LARGE, SMALL
from stallscope.lab.servers import SMALL_CPU_CACHE, SMALL_SGLANG_CACHE
from stallscope.load.words import Words
from stallscope.units import counted

# vLLM on the CPU has blocks of 128 tokens.
_PREFIX_TOKENS = {LLAMA: (130, 220), VLLM: (260, 300), GPU: (2000, 6000), SGLANG: (130, 220)}
_SMALL_GPU_CACHE = ("--kv-cache-memory-bytes=100000000", "--max-model-len=4096")
# A draft model does not inherit the attention backend.
_OWN_DRAFTS = (
    *("--spec-method", "draft_model", "--spec-model", MODEL, "--spec-tokens", "3"),
    *("--speculative-config", '{"attention_backend": "TRITON_ATTN"}'),
)


def few_slots(rng: Random, setup: Setup) -> Variants:
    # Any other server takes a minute to start, so all its cases share one.
    slots = rng.choice([1, 2]) if setup.engine == LLAMA else 1 + (setup.engine == GPU)
    streams = rng.randint(slots + 1, 8 if setup.engine == GPU else 4)
    setup = with_streams(with_model(setup, SMALL), streams)
    return Variants(f"{counted(slots, 'slot')}", setup.with_server(slots=slots), setup)


def long_prompts(rng: Random, setup: Setup) -> Variants:
    tokens, pause_s = rng.randint(300, 500), rng.uniform(1.0, 2.5)
    if setup.engine == GPU:
        tokens, pause_s = tokens * (60 if setup.server.model == SMALL else 24), pause_s / 4
    elif not setup.load.rate and setup.load.concurrency == 4:
        setup = with_streams(setup, 3)
    faulty = setup.with_fault(
        lambda at: faults.other_client(at.server, input_tokens=tokens, pause_s=pause_s)
    )
    return Variants(f"another client's {tokens} tokens, {pause_s:.1f} s apart", faulty, setup)


def small_cache(rng: Random, setup: Setup) -> Variants:
    if setup.engine == GPU:
        setup = with_model(setup, SMALL).with_load(
            input_tokens=rng.randint(200, 300), output_tokens=rng.randint(300, 400)
        )
        setup = with_streams(setup, rng.randint(24, 32), min_rounds=1)
        return Variants("a KV cache of 8,000 tokens", setup.with_server(*_SMALL_GPU_CACHE), setup)
    lengths = {"input_tokens": rng.randint(24, 30), "output_tokens": rng.randint(46, 56)}
    setup = with_streams(setup.with_load(endpoint="completions", **lengths), 4, min_rounds=1)
    flags = SMALL_SGLANG_CACHE if setup.engine == SGLANG else SMALL_CPU_CACHE
    return Variants("a KV cache of 224 tokens", setup.with_server(*flags), setup)


def large_heap(rng: Random, setup: Setup) -> Variants:
    objects = rng.randint(3, 6) * (400_000 if setup.engine == GPU else 10**6)
    faulty = setup.with_fault(
        lambda at: faults.worker_fault(at.server, "collect_large_heap", objects)
    )
    return Variants(f"collections of {objects:,} objects", faulty, setup)


def shared_prefix(rng: Random, setup: Setup) -> Setup:
    tokens = rng.randint(*_PREFIX_TOKENS[setup.engine])
    setup = with_streams(with_model(setup, LARGE).with_load(output_tokens=rng.randint(6, 10)), 1)
    if setup.engine == GPU:
        return replace(setup.with_load(prefix_tokens=tokens, requests=16), span_s=1.5)
    setup = setup.with_load(prefix_tokens=tokens, requests=5)
    if setup.engine == LLAMA:
        # With flash attention, a CPU prefills a few tokens about as slowly as a whole prompt.
        setup = setup.with_server("--flash-attn", rng.choice(["off", "off", "on"]))
    return replace(setup, span_s=setup.span_s + 1)


def cache_off(rng: Random, setup: Setup) -> Variants:
    setup = shared_prefix(rng, setup)
    if setup.engine == LLAMA:
        faulty = setup.with_load(extra_body={"cache_prompt": False})
    elif setup.engine == SGLANG:
        faulty = setup.with_server("--disable-radix-cache")
    else:
        faulty = setup.with_server("--no-enable-prefix-caching")
    return Variants(f"no cache for a prefix of {setup.load.prefix_tokens} tokens", faulty, setup)


def prefixes_in_turn(rng: Random, setup: Setup) -> Variants:
    setup = shared_prefix(rng, setup).with_load(prefixes=2, requests=6).with_server(slots=1)
    return Variants(
        "two prefixes take turns in one slot", setup, setup.with_server("--cache-ram", "512")
    )


def stamp_first(rng: Random, setup: Setup) -> Variants:
    setup = shared_prefix(rng, setup)
    shared = Words().text(setup.load.prefix_tokens, str(rng.random()))
    greeting = Words().text(rng.randint(0, 12), "greeting")
    hours = range(1, max(setup.load.requests or 0, 6) + 1)
    stamps = [f"{hour}:{rng.randint(10, 59)} is the time." for hour in hours]
    setup = setup.with_load(prefix_tokens=0)
    return Variants(
        "a time comes before the text that the prompts share",
        replace(setup, prompts=tuple(f"{greeting} {stamp} {shared}" for stamp in stamps)),
        replace(setup, prompts=tuple(f"{greeting} {shared} {stamp}" for stamp in stamps)),
    )


def wasted_drafts(rng: Random, setup: Setup) -> Variants:
    if setup.engine == GPU:
        setup = with_model(setup, SMALL)
        return Variants(
            "the model drafts 3 tokens for itself", setup.with_server(*_OWN_DRAFTS), setup
        )
    if rng.random() < 0.5:
        length = rng.randint(3, 8)
        flags = f"draft-simple -md {MODEL} -td 1 --spec-draft-p-min 0 --spec-draft-n-max {length}"
        how = f"the model drafts {length} tokens for itself"
    else:
        length = rng.randint(8, 16)
        flags = f"ngram-simple --spec-ngram-simple-size-n 1 --spec-ngram-simple-size-m {length}"
        how = f"{length} tokens are drafted from one that matches"
    return Variants(how, setup.with_server("--spec-type", *flags.split()), setup)


KINDS = (
    Kind("slots", "queueing", few_slots),
    Kind("long-prompts", "prefill-interference", long_prompts),
    Kind("stamp-first", "prefix-cache-miss", stamp_first),
    Kind("cache-off", "prefix-cache-miss", cache_off),
    Kind("prefixes-in-turn", "prefix-cache-miss", prefixes_in_turn, (LLAMA,)),
    Kind("drafts", "speculation-loss", wasted_drafts, (LLAMA, GPU)),
    Kind("small-kv", "kv-preemption", small_cache, PROBED),
    Kind("large-heap", "gc-pause", large_heap, PROBED),
)
