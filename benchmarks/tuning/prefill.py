"""Times a long prefill in servers that run side by side, which `tune` cannot afford to do.

Usage: prefill.py SECONDS URL...

The servers take turns, so a drift of the host or the GPU falls on all alike. Each is set against
the first. Two starts without a table show what a start alone changes. They serve the model `m`.
"""

import json
import random
import sys
import time
from urllib.request import Request, urlopen

import numpy as np
from scipy import stats

TOKENS, WARM_UPS = 3000, 3


def prefill_s(url, prompt):
    body = json.dumps({"model": "m", "prompt": prompt, "max_tokens": 1, "temperature": 0}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urlopen(request, timeout=30) as reply:
        reply.read()
    return time.perf_counter() - started


def take_turns(seconds, urls):
    def one_round():
        prompt = random.choices(range(100, 10_000), k=TOKENS)
        took_s = {url: prefill_s(url, prompt) for url in random.sample(urls, len(urls))}
        return [took_s[url] for url in urls]

    for _ in range(WARM_UPS):
        one_round()
    rounds, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        rounds.append(one_round())
    times_s = np.array(rounds).T
    print(f"{urls[0]}: {1e3 * np.median(times_s[0]):.2f} ms, in {len(rounds)} rounds")
    for url, changes in zip(urls[1:], times_s[1:] / times_s[0] - 1, strict=True):
        low, high = stats.quantile_test(changes).confidence_interval(0.95)
        print(f"{url}: {np.median(changes):+.2%} ({low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    take_turns(float(sys.argv[1]), sys.argv[2:])
