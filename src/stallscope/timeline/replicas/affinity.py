"""Whether prompts missed the prefix cache because a conversation went to another replica."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import Request
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Ints, Level
from stallscope.signals.settings import every_setting, number_in
from stallscope.timeline.replicas.counted import count_windows
from stallscope.timeline.waste.prefix_misses import PrefixReuse

# A cache that gives back less than this share of what its own replica was sent is at fault itself.
_WORKING = 0.25
# A chat template may rewrite the answers, so only the misses of earlier prompts count.
_PROMPTS_FOUND = 0.75


@dataclass(frozen=True)
class Affinity:
    """Of the turns after a conversation's first. `moved` is None if it is not known where each
    went. `hit_share` is of all prompt tokens, and `sticky_share` what it would be without misses.
    """

    later_turns: int
    moved: int | None
    hit_share: float
    sticky_share: float


def placed_affinity(
    run: Run, sent: Requests, replica: Ints, reuses: Sequence[PrefixReuse], replicas: Sequence[Run]
) -> Affinity | None:
    """`replica` goes with `sent`. None unless the moves account for most of the misses."""
    held = elsewhere = 0.0
    later = moved = 0
    for turns in _conversations(run, sent):
        history = {}
        for before, row in pairwise(turns):
            history[replica[before]] = sent.shared_tokens[row]
            held += (here := history.get(replica[row], 0.0))
            elsewhere += sent.shared_tokens[row] - here
            later, moved = later + 1, moved + int(replica[row] != replica[before])
    cached, missed = (sum(getattr(one, n).sum() for one in reuses) for n in ("cached", "missed"))
    if not 0 < missed <= 2 * elsewhere or cached < _WORKING * held or not _may_cache(replicas):
        return None
    return _affinity(later, moved, reuses)


def counted_affinity(
    run: Run, sent: Requests, reuse: PrefixReuse, replicas: Sequence[Run]
) -> Affinity | None:
    """By elimination: the caches are on, and too large to have evicted what was missed."""
    conversations = [turns for turns in _conversations(run, sent) if len(turns) > 1]
    earlier = sum(np.nansum(sent.prompt_tokens[turns[:-1]]) for turns in conversations)
    later = sum(len(turns) - 1 for turns in conversations)
    if not reuse.missed.any() or reuse.cached.sum() >= _PROMPTS_FOUND * earlier:
        return None
    ends = np.array([(turns[0], turns[-1]) for turns in conversations]).T
    first_s, last_s = sent.sent_s[ends[0]], sent.sent_s[ends[1]]
    at_once, turn_s = Level.of_intervals(first_s, last_s).levels.max(), (last_s - first_s).sum()
    used = [(own, count_windows(Metrics(own))) for own in replicas]
    used = [(own, counted) for own, counted in used if counted.prompt_tokens]
    for own, counted in used:
        server = own.manifest.server
        between = (counted.prefilled_tokens + counted.output_tokens) * turn_s / later
        if room := _kv_tokens(server.settings):
            if between > room * counted.period_s:
                return None
        elif not (reuse.cached.any() and at_once <= (server.slots or 0)):
            return None
    return _affinity(later, None, [reuse]) if len(used) > 1 and _may_cache(replicas) else None


def _conversations(run: Run, sent: Requests) -> list[list[int]]:
    """The rows of each one's turns. Older runs did not record them."""
    first = np.unique(run.column(Request, "request"), return_index=True)[1]
    number = run.column(Request, "conversation")[first]
    rows: dict[tuple[int, str, int], list[int]] = {}
    for row in np.flatnonzero(np.isin(sent.id, sent.answered_load().id) & (number >= 0)).tolist():
        rows.setdefault((sent.stage[row], sent.class_name[row], number[row]), []).append(row)
    return [sorted(turns, key=sent.turn.__getitem__) for turns in rows.values()]


def _may_cache(replicas: Sequence[Run]) -> bool:
    off = {("prefix_caching", "off"), ("enable_prefix_caching", "False"), ("no_cache_prompt", "on")}
    return not any(off & every_setting(own).items() for own in replicas)


def _kv_tokens(settings: dict[str, str]) -> int:
    blocks = number_in(settings, "num_gpu_blocks") * number_in(settings, "block_size")
    return number_in(settings, "kv_tokens") or blocks


def _affinity(later: int, moved: int | None, reuses: Sequence[PrefixReuse]) -> Affinity:
    prompt, cached, missed = np.sum(
        [(one.prompt.sum(), one.cached.sum(), one.missed.sum()) for one in reuses], axis=0
    )
    return Affinity(later, moved, float(cached / prompt), float(min((cached + missed) / prompt, 1)))
