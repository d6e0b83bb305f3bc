"""The lab's scorecard as a document, and a line of progress for each case."""

from stallscope.lab.scoring.card import Score, Scorecard, ScoredCase, is_right
from stallscope.lab.scoring.levels import HOST, LAUNCHED, URL
from stallscope.report.document import Document, Section, Table, Text
from stallscope.units import counted

_LEVELS = (URL, HOST, LAUNCHED)
_ROWS = {
    "right_first": "Right cause first",
    "wrong_first": "Wrong cause first",
    "silent": "No cause named",
    "extra": "Right, with a needless finding",
    "false_alarms": "False alarms",
    "both_of_pair": "Both causes of a pair",
    "median_prediction_error": "Median prediction error",
    "intervals_hold": "Gain inside its interval",
    "median_unexplained_share": "Median unexplained share",
}


_DRAWN_ROWS = {
    "named": "The first finding names the culprit",
    "misnamed": "It names another",
    "large_called_healthy": "Called healthy, from 2x",
    "rest_called_healthy": "Called healthy, below 2x",
    "false_alarms": "False alarms on decoys",
    "median_prediction_error": "Median prediction error",
}


def case_line(case: ScoredCase) -> str:
    truth, answer = case.truth, case.answers[LAUNCHED]
    mark = "weak" if truth.too_weak else "ok" if is_right(truth, answer) else "MISS"
    line = f"{mark:4} {truth.engine}-{truth.seed} {truth.kind}: {truth.how}"
    line += f" -> {', '.join(answer.found) or 'no finding'}"
    if answer.predicted_speedup and truth.gain:
        line += f"; {answer.predicted_speedup:.2f}x predicted, {truth.gain:.2f}x measured"
    elif truth.is_drawn:
        line += f" ({answer.assessment}); {truth.gain:.2f}x measured"
    return line


def card_document(card: Scorecard) -> Document:
    rows = [
        (heading, *(_cell(getattr(score, name)) for score in card.scores.values()))
        for name, heading in _ROWS.items()
    ]
    levels = {name: score for name, score in card.scores.items() if name in _LEVELS}
    tables = [Table(("", *card.scores), rows), _confusion(levels)] if card.scores else []
    drawn = [
        (heading, *(_cell(getattr(score, name)) for score in card.drawn.values()))
        for name, heading in _DRAWN_ROWS.items()
    ]
    tables += [Table(("Drawn at random", *card.drawn), drawn)] if card.drawn else []
    notes = [f"Skipped: {reason}" for reason in card.skipped]
    if card.too_weak:
        named = sum(bool(c.answers[LAUNCHED].found) for c in card.cases if c.truth.too_weak)
        notes.append(
            f"Not scored: {counted(card.too_weak, 'fault')} that cost too little to count; "
            f"{named} of them had a finding."
        )
    if card.median_control_ratio:
        notes.append(
            f"Two runs without a fault differed by {card.median_control_ratio - 1:.0%} (median)."
        )
    return Document(body=[Section("", tables), *map(Text, notes)])


def _confusion(scores: dict[str, Score]) -> Table:
    rows = []
    for cause in sorted({cause for score in scores.values() for cause in score.confusion}):
        cells = [
            ", ".join(f"{'right' if first == cause else first} {count}" for first, count in counts)
            for counts in (
                sorted(score.confusion.get(cause, {}).items()) for score in scores.values()
            )
        ]
        rows.append((cause, *cells))
    return Table(("Injected", *(f"First at {name}" for name in scores)), rows)


def _cell(value: object) -> str:
    return f"{value:.1%}" if isinstance(value, float) else str(value or "-")
