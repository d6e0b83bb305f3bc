"""Times servers that run side by side, which `tune` cannot afford to do.

Usage: side_by_side.py SECONDS URL...

The servers take turns, so a drift of the host or the GPU falls on all alike. Each is set against
the first. Two starts without a table show what a start alone changes. They serve the model `m`.
Each of the loads takes SECONDS.
"""

import json
import random
import sys
import time
from functools import partial
from urllib.request import Request, urlopen

import numpy as np
from scipy import stats

WARM_UPS = 2


def request_s(url, prompts, tokens):
    body = {"model": "m", "prompt": prompts, "max_tokens": tokens, "ignore_eos": True}
    body = json.dumps(body | {"temperature": 0}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urlopen(request, timeout=30) as reply:
        reply.read()
    return time.perf_counter() - started


def prompts(seed, count, tokens):
    draws = random.Random(seed)
    return [draws.choices(range(100, 10_000), k=tokens) for _ in range(count)]


def prefill_s(url, seed):
    return request_s(url, prompts(seed, 1, 3000), 1)


def tpot_s(url, seed, streams):
    """Prompts of under a block are never cached, so both requests have the same prefill."""
    own = prompts(seed, streams, 8)
    return (request_s(url, own, 68) - request_s(url, own, 4)) / 64


def take_turns(measure, seconds, urls):
    def one_round():
        seed = random.random()
        took_s = {url: measure(url, seed) for url in random.sample(urls, len(urls))}
        return [took_s[url] for url in urls]

    for _ in range(WARM_UPS):
        one_round()
    rounds, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        rounds.append(one_round())
    times_s = np.array(rounds).T
    print(f"  {urls[0]}: {1e3 * np.median(times_s[0]):.2f} ms, in {len(rounds)} rounds")
    for url, changes in zip(urls[1:], times_s[1:] / times_s[0] - 1, strict=True):
        low, high = stats.quantile_test(changes).confidence_interval(0.95)
        print(f"  {url}: {np.median(changes):+.2%} ({low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    loads = {f"TPOT at {n} streams": partial(tpot_s, streams=n) for n in (1, 8)}
    for name, measure in ({"A prefill of 3,000 tokens": prefill_s} | loads).items():
        print(name, flush=True)
        take_turns(measure, float(sys.argv[1]), sys.argv[2:])
