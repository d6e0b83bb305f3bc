"""Scores `history` on what `incident_lab.py` recorded.

Usage: incident_scores.py OUT [MATCH...]
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import median

from incident_lab import SCRAPE_S
from monitoring import prometheus

from stallscope import history

# These say that no cause was seen.
UNNAMED = ("unexplained", "slow-steps")


@dataclass
class Score:
    period: dict
    cause: str | None = None
    start_error_s: float | None = None
    end_error_s: float | None = None
    named: bool = False
    wrong: bool = False

    @property
    def dated(self):
        errors_s = self.start_error_s, self.end_error_s
        return self.cause is not None and max(map(abs, errors_s)) <= 2 * SCRAPE_S


def score(result, periods):
    """One score for each injected incident, and the reported ones that belong to none."""
    started_s = datetime.fromisoformat(result.coverage.started).timestamp()
    left, scores = list(result.incidents), []
    for period in (one for one in periods if one["cause"]):
        start_s, end_s = period["start_s"] - started_s, period["end_s"] - started_s
        own = [
            one
            for one in left
            if (one.replica or period["replica"]).startswith(period["replica"])
            and min(one.end_s, end_s + SCRAPE_S) > max(one.start_s, start_s)
        ]
        left = [one for one in left if one not in own]
        scores.append(_score(period, own, start_s, end_s))
    return scores, left


def _score(period, own, start_s, end_s):
    if not own:
        return Score(period)
    main = max(own, key=lambda one: one.duration_s)
    # Slow steps are named only with the restart that brought them.
    named = main.cause == period["cause"] and (main.cause not in UNNAMED or bool(main.culprit))
    wrong = any(one.cause not in (period["cause"], *UNNAMED) for one in own)
    first_s, last_s = min(one.start_s for one in own), max(one.end_s for one in own)
    return Score(period, main.cause, first_s - start_s, last_s - end_s, named, wrong)


def show(result, periods):
    scores, false = score(result, periods)
    for one in scores:
        period = one.period
        quiet = (p for p in periods if p["replica"] == period["replica"] and not p["cause"])
        slower = (period["token_s"] or 0) / median(p["token_s"] for p in quiet if p["token_s"])
        errors = f"{one.start_error_s:+4.0f} {one.end_error_s:+4.0f} s" if one.cause else ""
        marks = " undated" * (not one.dated) + " unnamed" * (not one.named) + " WRONG" * one.wrong
        case = f"{period['replica']:6} {period['kind']:16} {slower:5.1f}x"
        print(f"{case} {one.cause!s:21} {errors}{marks}")
    for one in false:
        print("false:", one)
    dated, named, wrong = (sum(getattr(s, n) for s in scores) for n in ("dated", "named", "wrong"))
    print(
        f"Of {len(scores)}: {dated} dated, {named} named, {wrong} wrong; {len(false)} false in "
        f"{len(periods) - len(scores)} quiet periods"
    )


if __name__ == "__main__":
    truth = json.loads(Path(sys.argv[1], "truth.json").read_text())
    span = {"start": truth[0]["start_s"], "end": max(one["end_s"] for one in truth)}
    with prometheus(Path(sys.argv[1])) as url, tempfile.TemporaryDirectory() as out:
        show(history(url, **span, match=sys.argv[2:], out=out, html=False), truth)
