"""Something between the engine and the client buffers the stream and passes it on in bursts. The
first token arrives late, and the last does not.

Most answers began with a burst of tokens, while the client was ready to read. The loss is the time
for which the first token was held, from the server's own timings or the pace of later chunks. So
`predicted_speedup` is 1, and the gain is in `predicted_ttft_speedup`. nginx does not hold a stream
by default; with `gzip_types text/event-stream` it does.
"""

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.timeline.delivery import is_measured
from stallscope.timeline.state import State
from stallscope.units import duration


def detect(seen: LoadEvidence) -> Candidate:
    timeline, requests = seen.timeline, seen.timeline.requests
    held_s = np.zeros(len(requests)) + timeline.buffered_s
    measured = seen.probed is not None or is_measured(requests, seen.metrics)
    return Candidate(
        f"Tokens came in bursts. The first was held for {duration(held_s.mean())} after "
        f"the engine made it{'' if measured else ' (estimated: the server gives no timings)'}, "
        "while the client was ready to read. The last token is not delayed.",
        "Stop the proxy from compressing or collecting the stream: in nginx, take "
        "text/event-stream out of gzip_types, or set proxy_buffering off. A gateway that checks "
        "whole answers has the same effect.",
        ruled_out_reason=f"held first tokens took {timeline.share(State.BUFFERED):.0%} "
        "of request time"
        if held_s.any()
        else "tokens did not come in bursts",
    )


CAUSE = Cause(
    "proxy-buffering",
    __doc__,
    Source.LOAD,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.BUFFERED,),
)
