"""The engine's thread is blocked in its own reads or writes of files.

Page faults do not count. Where the kernel says what the thread waited in, that must be I/O, since a
driver's lock is an uninterruptible sleep too. Its CPU time in the kernel counts as well, up to the
length of the wait.
"""

from collections import Counter

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.run.tables import ThreadState
from stallscope.signals.memory import busiest_disk
from stallscope.timeline.state import State
from stallscope.units import duration, size


def detect(seen: LiveEvidence) -> Candidate | None:
    if not (host := seen.timeline.host):
        return None
    share, rows = seen.timeline.busy_share(State.STORAGE), host.samples.rows[State.STORAGE]
    places = Counter(filter(None, np.asarray(seen.run.column(ThreadState, "wchan"))[rows]))
    read, written = seen.counted("read_bytes"), seen.counted("written_bytes")
    evidence = (
        f"The engine's thread spent {share:.0%} of its busy time on blocking I/O, outside page "
        f"faults{f' (mostly in {places.most_common(1)[0][0]})' if places else ''}. It read "
        f"{size(read)} from disks and wrote {size(written)}."
    )
    if disk := busiest_disk(seen.run, seen.timeline.edges[0], seen.timeline.edges[-1]):
        evidence += f" The busiest disk, {disk.name}, took {duration(disk.each_s)} for a request."
    doing = "writes, such as a log or a saved cache" if written > read else "reads"
    return Candidate(
        evidence,
        f"Take what it {doing}{',' * (written > read)} off the engine's thread or onto a "
        "faster disk, and check its cgroup for an I/O limit (io.max, blkio.throttle).",
        ruled_out_reason=f"the engine waited for its own I/O {share:.0%} of its busy time",
    )


CAUSE = Cause(
    "storage-latency",
    __doc__,
    Source.HOST,
    tested_on="vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.STORAGE,),
)
