"""Ollama's log, which holds its runner's, and what `ollama run --verbose` and `ollama ps` print.

Each load of a model is a start.
"""

import re
from collections import deque
from dataclasses import replace

from stallscope.engines.logs import llamacpp
from stallscope.engines.logs.deployment import add_device, note_experts
from stallscope.engines.logs.rules import (
    PREFIX_CHARS,
    TIME_OF_DAY,
    Found,
    LogFormat,
    has_served,
    note_count,
    pattern,
    seconds_of_day,
)
from stallscope.engines.logs.start import Line, Start
from stallscope.run.served import Request
from stallscope.run.startup import Phase

_HEAD = pattern(
    r"level=[A-Z]{4,5} source=[\w.]{1,40}:\d+ msg=\"?"
    rf"|\[GIN\] \d{{4}}/\d\d/\d\d - {TIME_OF_DAY} \| *"
)
_PRINTED = pattern(r"(?:prompt )?eval (?:count|duration): |\d{1,3}%/\d{1,3}% CPU/GPU")
_DURATION = r"((?:\d{1,9}(?:\.\d{1,9})?(?:h|ms|m|s|[nuµμ]s)){1,3})"
_PART = re.compile(r"([\d.]+)(\D+)")
_UNIT_S = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "ns": 1e-9}
_LAYERS = pattern(r"layers\.requested=(-?\d{1,9}) layers\.model=<I> layers\.offload=<I>")
_SIZE = r'"<N> ([KMG]iB|B)"'
_CACHE, _WEIGHTS = pattern(rf"required\.kv={_SIZE}"), pattern(rf"weights\.total={_SIZE}")
_RUNNER = {
    "slots": pattern(r"(?:--parallel |-np |Parallel:)<I>"),
    "context_tokens": pattern(r"(?:--ctx-size | -c |KvSize:)<I>"),
}
# A request that ends this soon after a load had no prompt, and only asked for that load.
_ONLY_LOAD_S = 1.0


def _split(text: str) -> Line | None:
    """Only answers are timed: the runner's lines have another clock, or none."""
    if head := _HEAD.search(text, 0, PREFIX_CHARS):
        return Line(text[head.end() :], seconds_of_day(head) if head["h"] else None)
    line = llamacpp.split(text)
    return line and Line(line.message)


def _finish(start: Start) -> None:
    llamacpp.finish(start)
    start.phases_s.clear()
    if load_s := start.noted.get("load_s"):
        start.phases_s |= {Phase.WEIGHT_LOAD: load_s, Phase.OTHER: 0.0}
        start.marks_s["answering"] = load_s
    # The answers' clock does not time the load.
    start.now_s = None
    if weight_bytes := start.noted.get("estimated_bytes"):
        start.deployed.setdefault("weight_bytes", weight_bytes)
    if share := start.noted.get("host_share"):
        start.deployed |= {"platform": "gpu", "host_share": share}


LOG = LogFormat("ollama", _split, _finish, _PRINTED, holds=llamacpp.LOG.engine)


def _seconds(duration: str) -> float:
    return sum(float(n) * _UNIT_S.get(unit, 1e-6) for n, unit in _PART.findall(duration))


def _bytes(found: Found) -> float:
    return float(found[1]) * llamacpp.UNIT_BYTES[found[2]]


@LOG.on(r"Listening on \S{1,99} \(version (\d[\w.+-]{0,40})\)")
def _version(start: Start, found: Found) -> None:
    start.machine.pop("devices", None)
    start.machine["version"] = found[1]


@LOG.on(r'inference compute" .{0,200}?library=(\w{1,20})')
def _device(start: Start, found: Found) -> None:
    named = dict(re.findall(r' (name|description)="([^"]{1,99})"', found.string))
    if found[1].lower() == "cpu":
        start.machine["platform"] = "cpu"
    else:
        add_device(start.machine, named.get("description") or named.get("name") or found[1])


@LOG.on(r'system memory"', begins=has_served)
def _loading(start: Start, found: Found) -> None:
    start.opened = True


@LOG.on(r'offload(?: to \w{1,20}")? (?:library=(\w{1,20}))?', begins=has_served)
def _estimate(start: Start, found: Found) -> None:
    """The runner's own lines follow, and count."""
    if (layers := _LAYERS.search(found.string)) and (found[1] or "").lower() != "cpu":
        asked, whole, fitting = map(int, layers.groups())
        llamacpp.note_layers(start, min(asked, whole) if asked >= 0 else fitting, whole)
    if cache := _CACHE.search(found.string):
        start.deployed["kv_bytes"] = _bytes(cache)
    if weights := _WEIGHTS.search(found.string):
        start.noted["estimated_bytes"] = _bytes(weights)


@LOG.on(r'starting (?:llama.server|runner)" .{0,400}--model', r"load request=", begins=has_served)
def _runner(start: Start, found: Found) -> None:
    start.opened = True
    for name, flag in _RUNNER.items():
        if given := flag.search(found.string):
            note_count(start, name, given[1])


@LOG.on(r"offloaded <I>/<I> layers to GPU", begins=has_served)
def _layers(start: Start, found: Found) -> None:
    llamacpp.note_layers(start, int(found[1]), int(found[2]))


@LOG.on(rf'model weights" (?:device|buffer)=(\w{{1,30}}) size={_SIZE}')
def _weights(start: Start, found: Found) -> None:
    """They are logged again for each attempt to fit them."""
    start.noted.get("buffers", {}).pop(found[1], None)
    start.noted["unmapped"] = True
    llamacpp.note_buffer(start, found)


@LOG.on(r'" architecture=(\w{1,40})')
def _architecture(start: Start, found: Found) -> None:
    note_experts(start, found[1])


@LOG.on(r'loaded runners" count=<I>')
def _runners(start: Start, found: Found) -> None:
    start.machine["runners"] = int(found[1])


@LOG.on(r"llama.(?:runner|server) started in <N> seconds")
def _loaded(start: Start, found: Found) -> None:
    start.answering = True
    start.noted["load_s"] = start.noted["unpaid_s"] = float(found[1])


@LOG.on(
    rf"<I> \| +{_DURATION} \| +\S{{1,60}} \| +POST +\"?/(?:api/(?:chat|generate)|v1/"
    r"(?:(?:chat/)?completions|responses|messages))\b"
)
def _answered(start: Start, found: Found) -> None:
    if 100 <= (status := int(found[1])) < 600:
        start.tally.statuses[status] += 1
    load_s = start.noted.pop("unpaid_s", 0)
    # A client that gives up on a model that is loaded gets a 500, and has waited all the same.
    served = status == 200 or (status == 500 and start.answering)
    if not served or (seconds := _seconds(found[2]) - load_s) <= _ONLY_LOAD_S * bool(load_s):
        return
    waited_s = _waited_s(start, seconds)
    start.tally.request(
        Request(running_s=round(seconds - waited_s, 6), waited_s=round(waited_s, 3))
    )


def _waited_s(start: Start, seconds: float) -> float:
    """With one slot, a request starts when the one before it has ended, to within a second."""
    ends_s = start.noted.setdefault("ends_s", deque(maxlen=start.deployed.get("slots", 0)))
    if start.now_s is None or start.machine.get("runners", 1) > 1 or not ends_s.maxlen:
        return 0
    free_s = ends_s[0] if len(ends_s) == ends_s.maxlen else None
    ends_s.append(start.now_s)
    return 0 if free_s is None else max(seconds - (start.now_s - free_s) - 1, 0)


@LOG.on(r"(prompt )?eval count: +<I>")
def _counted(start: Start, found: Found) -> None:
    start.noted["tokens"] = int(found[2])


@LOG.on(rf"(prompt )?eval duration: +{_DURATION}")
def _timed(start: Start, found: Found) -> None:
    seconds, tokens = _seconds(found[2]), start.noted.pop("tokens", 0)
    if found[1]:
        start.slots.prefilled(0, seconds, tokens, start.tally)
    else:
        start.slots.decoded(0, seconds, tokens, None, start.tally)


@LOG.on(r"(\d\d?)%/\d\d?% CPU/GPU")
def _split_model(start: Start, found: Found) -> None:
    start.noted["host_share"] = int(found[1]) / 100
    start.uses("weights_on_cpu", f"{int(found[1])}%", slow=True)


@LOG.on(r"(?:llm_)?load_tensors: offloaded <I>/<I> layers", begins=has_served, distinctive=False)
def _runner_layers(start: Start, found: Found) -> None:
    _layers(start, found)


LOG.rules.extend(replace(rule, begins=None, distinctive=False) for rule in llamacpp.LOG.rules)
