"""A recording as it would have been with less access."""

from dataclasses import replace

import msgspec

from stallscope.run.probe_tables import PROBE_TABLES, Step
from stallscope.run.reader import Run
from stallscope.run.tables import (
    Chunk,
    ClientTime,
    Metric,
    Outcome,
    PromptMatch,
    Request,
    Row,
    TrialRound,
)

URL, HOST, LAUNCHED = "url", "host", "launched"

_FROM_THE_URL = {Request, Chunk, Outcome, ClientTime, Metric, PromptMatch, TrialRound}
# What the engines report over HTTP; the rest is read from their command lines.
_SETTINGS_OVER_HTTP = {
    "block_size",
    "cache_dtype",
    "enable_prefix_caching",
    "num_gpu_blocks",
    "context_per_slot",
}


def at_each_level(run: Run) -> dict[str, Run]:
    """An engine without a probe has only its log to add when it is launched."""
    host = _without(run, set(PROBE_TABLES))
    host = replace(host, manifest=msgspec.structs.replace(run.manifest, log=None))
    server = run.manifest.server
    over_http = msgspec.structs.replace(
        server,
        # SGLang reports its command line.
        options=server.options if server.engine == "sglang" else None,
        # Only vLLM has no route that tells them.
        slots=None if server.engine == "vllm" else server.slots,
        settings={
            name: value for name, value in server.settings.items() if name in _SETTINGS_OVER_HTTP
        },
    )
    manifest = msgspec.structs.replace(host.manifest, server=over_http, model=None)
    url = replace(_without(run, set(run.tables) - _FROM_THE_URL), manifest=manifest)
    return {
        URL: url,
        HOST: host,
        LAUNCHED: run if len(run.tables[Step]) or run.manifest.log else host,
    }


def _without(run: Run, dropped: set[type[Row]]) -> Run:
    return replace(run, tables=run.tables | {row: run.tables[row].slice(0, 0) for row in dropped})
