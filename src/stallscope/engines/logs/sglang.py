"""SGLang's log."""

from msgspec.structs import replace

from stallscope.engines.attention import attention_backend
from stallscope.engines.logs import kernels
from stallscope.engines.logs.deployment import note_device, note_experts
from stallscope.engines.logs.rules import (
    GIB,
    PREFIX_CHARS,
    TIME_OF_DAY,
    Found,
    LogFormat,
    has_begun,
    note_count,
    pattern,
    seconds_of_day,
)
from stallscope.engines.logs.start import Line, Start
from stallscope.engines.sglang_settings import DECODE_GRAPHS, settings_of
from stallscope.run.served import Report
from stallscope.run.startup import Phase

# The ranks, and from 1.0 the process, as in ` DP1 TP2 PID19479`.
_HEAD = pattern(rf"\[\d{{4}}-\d\d-\d\d {TIME_OF_DAY}(?P<rank>(?: [A-Z_]{{2,9}}\d{{1,9}})*)\] ")
_ENGINE = pattern(r" DP<I>")
# The arguments are printed as a call in older versions, and as a dictionary in newer ones.
_ARGUMENT = pattern(r"[(\s{]'?(\w{1,40})(?:=|': )'?(\w{1,40})")
_DECODE_GRAPHS = pattern(
    r"(?:=|': ).{0,9999}?\bdecode(?:=|': )\w{0,40}[({]'?backend(?:=|': )"
    r"(?:<\w{1,40}\.\w{1,40}: )?'(\w{1,40})'"
)
_ELAPSED, _HELD = pattern(r"elapsed(?:=|: )<N> s"), pattern(r"mem usage=<N> GB")
_RUNNING, _WAITING = pattern(r"#running-req: <I>"), pattern(r"#queue-req: <I>")
_SPEED = pattern(r"gen throughput \(token/s\): <N>")
# A model with sliding windows has several KV pools, and the fullest limits admission.
_KV = pattern(r"(?<!cpu )token usage: <N>")
_DEFERRED = pattern(r"#(?:prealloc|transfer)-req: <I>")
_TOKENS, _ACCEPTED = pattern(r"#(?:full )?token: <I>"), pattern(r", accept len: <N>")
_GRAPH, _STATES = pattern(r"(cuda|cpu) graph: (True|False)"), pattern(r"mamba usage: <N>")
_MODEL = pattern(r"model_path'?[:=] ?'([^']{1,999})'")
# Decode steps from one report to the next, by default.
_REPORT_STEPS, _LONGEST_GAP_S = 40, 60
# Each request needs several states, so their pool is full well below 1.
_FULL_STATES = 0.6


def _split(text: str) -> Line | None:
    if not (head := _HEAD.search(text, 0, PREFIX_CHARS)):
        return None
    engine = "".join(_ENGINE.findall(head["rank"])[:1])
    return Line(text[head.end() :], seconds_of_day(head), writer=head["rank"], engine=engine)


def _finish(start: Start) -> None:
    marks_s = start.marks_s
    start.phase(Phase.IMPORTS, marks_s.get("scheduler") if start.opened else None)
    start.phase(Phase.WEIGHT_LOAD, start.most("load"))
    start.phase(Phase.GRAPH_CAPTURE, start.most("capture"))
    start.phase(Phase.WARM_UP, start.between("listening", "warm"))
    if held_gib := start.most("held"):
        start.facts["weight_bytes"] = held_gib * (start.most("ranks") or 1) * GIB
    if cached := start.tally.tokens["cached"]:
        start.tally.prefix_hit_share = cached / (cached + start.tally.tokens["new"])
    if start.tally.tokens["without graph"] > 3 * start.tally.tokens["with graph"]:
        start.noted["eager"] = True
    kernels.finish(start)


LOG = LogFormat("sglang", _split, _finish, pattern(r"(?:Decode|Prefill) batch[.,] #"))
kernels.add_rules(LOG)


@LOG.on(r"server_args=", begins=has_begun)
def _arguments(start: Start, found: Found) -> None:
    """SGLang prints them after it has resolved them, so what the user set is not known."""
    start.opened, given = True, dict(reversed(_ARGUMENT.findall(found.string)))
    tensor, pipeline = (given.get(name, "1")[:4] for name in ("tp_size", "pp_size"))
    if tensor.isdecimal() and pipeline.isdecimal():
        start.add("ranks", int(tensor) * int(pipeline))
        note_count(start, "tensor_parallel", tensor)
        start.noted["stages"] = int(pipeline) or 1
    start.noted |= {"arguments": found.string, "quantisation": given.get("quantization", "")}
    if model := _MODEL.search(found.string):
        start.noted["model"] = model[1]
    if given.get("device") in ("cuda", "xpu", "cpu"):
        start.machine["platform"] = given["device"]
    for ours, theirs in (("steps", "decode_log_interval"), ("offloaded_gib", "cpu_offload_gb")):
        if given.get(theirs, "").isdecimal():
            start.noted[ours] = int(given[theirs][:9])
    if given.get("load_format") == "dummy":
        start.facts["weight_source"] = "random"
    if graphs := _DECODE_GRAPHS.match(found.string.partition("cuda_graph_config")[2]):
        given[DECODE_GRAPHS] = graphs[1]
    for setting in settings_of(given):
        start.uses(setting.name, setting.in_effect, slow=setting.may_slow)


@LOG.on(
    r"Attention backend not (?:set|specified)\. Use (\w{1,40}) backend by default", may_begin=True
)
def _attention(start: Start, found: Found) -> None:
    start.uses("attention_backend", attention_backend(found[1]))


@LOG.on(r"max_running_requests is capped to <I>")
def _capped(start: Start, found: Found) -> None:
    start.uses("max_running_requests", str(int(found[1])), fell_back=True)
    note_count(start, "slots", found[1])
    start.deployed["slots_by_state"] = "mamba" in found.string


@LOG.on(r"max_total_num_tokens=<I>.{1,200}max_running_requests=<I>")
def _limits(start: Start, found: Found) -> None:
    start.uses("max_running_requests", str(int(found[2])))
    note_count(start, "kv_tokens", found[1])
    note_count(start, "slots", found[2])


@LOG.on(r"Load weight begin")
def _loading(start: Start, found: Found) -> None:
    start.mark("scheduler")
    start.marks_s.pop(f"loading{start.line.writer}", None)
    start.mark(f"loading{start.line.writer}")


@LOG.on(r"Load weight end")
def _loaded(start: Start, found: Found) -> None:
    began_s = start.marks_s.get(f"loading{start.line.writer}")
    if elapsed := _ELAPSED.search(found.string):
        start.add("load", float(elapsed[1]))
    # Weights that were read during the graphs' capture cost no time of their own.
    elif began_s is not None and start.now_s is not None and "overlap" not in found.string:
        start.add("load", start.now_s - began_s)
    if held := _HELD.search(found.string):
        start.add("held", float(held[1]))
        held_gib = start.noted["held_gib"] = max(start.noted.get("held_gib", 0), float(held[1]))
        start.deployed["weight_bytes"] = held_gib * start.noted.get("stages", 1) * GIB
    note_experts(start, found.string)


@LOG.on(r"Capture [\w -]{0,60}graph end")
def _captured(start: Start, found: Found) -> None:
    if elapsed := _ELAPSED.search(found.string):
        start.add("capture", float(elapsed[1]))


@LOG.on(r"INFO: +Uvicorn running on", distinctive=False)
def _answering(start: Start, found: Found) -> None:
    start.answer()
    start.mark("listening")


@LOG.on(r"The server is fired up and ready to roll")
def _warm(start: Start, found: Found) -> None:
    start.answer()
    start.mark("warm")


@LOG.on(r"Decode batch")
def _report(start: Start, found: Found) -> None:
    text = found.string
    running, waiting, speed = (field.search(text) for field in (_RUNNING, _WAITING, _SPEED))
    usage = max(map(float, _KV.findall(text)), default=None)
    if running and waiting and speed and usage is not None and start.is_reporting_rank("load"):
        report = Report(
            running=int(running[1]),
            waiting=int(waiting[1]),
            deferred=sum(map(int, _DEFERRED.findall(text))),
            kv_usage=usage,
            output_tokens_per_s=float(speed[1]),
            kv_tokens=int(held[1]) if (held := _TOKENS.search(text)) else None,
        )
        start.tally.report(start.line.engine, _timed(start, report, text))
        if graph := _GRAPH.search(text):
            start.tally.tokens["with graph" if graph[2] == "True" else "without graph"] += 1
            if graph[1] == "cpu" or graph[2] == "True":
                start.machine.setdefault("platform", "cpu" if graph[1] == "cpu" else "gpu")
        if report.waiting and (states := _STATES.search(text)) and float(states[1]) >= _FULL_STATES:
            start.deployed.setdefault("slots_by_state", True)


def _timed(start: Start, report: Report, text: str) -> Report:
    """Stamps are whole seconds, so the time comes from the steps. The rate counts idle time too."""
    engine, noted, tokens = start.line.engine, start.noted, start.tally.tokens
    each = float(accepted[1]) if (accepted := _ACCEPTED.search(text)) else 1.0
    if accepted:
        # Not every release logs how many were drafted, so it is the drafts' part of the output.
        tokens.update(accepted=round(100 * max(each - 1, 0)), drafted=round(100 * max(each, 1)))
    made = noted.get("steps", _REPORT_STEPS) * report.running * each
    seconds = made / max(report.output_tokens_per_s, 0.005)
    gap_s, idle = start.since(f"report {engine}"), noted.pop(f"idle {engine}", False)
    if gap_s is not None and not idle and 2 * seconds + 2 < gap_s <= _LONGEST_GAP_S:
        seconds = gap_s
    elif idle or start.now_s is not None:
        # A first line's rate may be over any time since the start.
        seconds = min(seconds, (gap_s or 0) + 1)
    prompts = noted.pop(f"prompts {engine}", 0) / max(seconds, 1e-3)
    follows = not idle and (gap_s or 0) <= 2 * seconds + 2
    # Where the prefills were filtered out, only the cache shows that the requests are new ones.
    held, noted[f"held {engine}"] = noted.get(f"held {engine}"), report.kv_tokens
    if held and report.kv_tokens and not tokens["new"] and report.running == 1 > report.waiting:
        follows &= 0 <= report.kv_tokens - held <= 1.1 * made
    return replace(
        report, seconds=round(seconds, 4), prompt_tokens_per_s=round(prompts, 1), follows=follows
    )


@LOG.on(r"Prefill batch.{1,40}#new-token: <I>, #cached-token: <I>")
def _prefill(start: Start, found: Found) -> None:
    start.tally.tokens.update(new=int(found[1]), cached=int(found[2]))
    if start.is_reporting_rank("prefill"):
        engine, noted = start.line.engine, start.noted
        noted[f"prompts {engine}"] = noted.get(f"prompts {engine}", 0) + int(found[1])
        if "#running-req: 0," in found.string and not noted.get(f"idle {engine}"):
            noted[f"idle {engine}"] = True
            start.since(f"report {engine}")


@LOG.on(r"(?:KV cache pool is full|Decode out of memory).{1,40}#retracted_reqs: <I>")
def _retracted(start: Start, found: Found) -> None:
    if start.is_reporting_rank("retractions"):
        start.tally.preempted(start.line.engine, int(found[1]))


@LOG.states(r"Using .{0,400}")
def _kernels(start: Start, found: Found) -> None:
    note_experts(start, found[0])
    note_device(start, found.string)


LOG.falls_back("cuda_graphs", "none", r"(?i:cuda) graph is disabled ", may_begin=True)
LOG.marks(r"Init (?:torch distributed|parallel) begin", "scheduler")
LOG.ends(
    stopping=("SIGTERM received",),
    crashed=(
        r"(?:Scheduler|\w{1,20}(?:Manager|Controller)) hit an exception",
        # Not by SIGINT or SIGTERM, which a whole group of processes may get at once.
        r"Subprocess .{1,80} crashed with exit code (?!-2\b|-15\b)",
    ),
)
