"""The scorecard in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stallscope.lab.scoring.card import Score, Scorecard, ScoredCase, is_right
from stallscope.lab.scoring.levels import HOST, LAUNCHED, URL
from stallscope.report.wording import printable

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


def case_line(case: ScoredCase) -> str:
    truth, answer = case.truth, case.answers[LAUNCHED]
    mark = "weak" if truth.too_weak else "ok" if is_right(truth, answer) else "MISS"
    line = f"{mark:4} {truth.engine}-{truth.seed} {truth.kind}: {truth.how}"
    line += f" -> {', '.join(answer.found) or 'no finding'}"
    if answer.predicted_speedup and truth.gain:
        line += f"; {answer.predicted_speedup:.2f}x predicted, {truth.gain:.2f}x measured"
    return printable(line)


def show_card(card: Scorecard, console: Console) -> None:
    table = Table("", *card.scores, box=box.SIMPLE_HEAD)
    for name, heading in _ROWS.items():
        table.add_row(heading, *(_cell(getattr(score, name)) for score in card.scores.values()))
    if card.scores:
        console.print(table, _confusion({n: s for n, s in card.scores.items() if n in _LEVELS}))
    notes = [f"Skipped: {reason}" for reason in card.skipped]
    if card.too_weak:
        named = sum(bool(c.answers[LAUNCHED].found) for c in card.cases if c.truth.too_weak)
        notes.append(
            f"{card.too_weak} fault(s) cost too little to count, and are not scored; "
            f"{named} of them had a finding."
        )
    if card.median_control_ratio:
        notes.append(
            f"Two runs without a fault differed by {card.median_control_ratio - 1:.0%} (median)."
        )
    for note in notes:
        console.print(Text(printable(note)))


def _confusion(scores: dict[str, Score]) -> Table:
    table = Table("Injected", *(f"First at {name}" for name in scores), box=box.SIMPLE_HEAD)
    for cause in sorted({cause for score in scores.values() for cause in score.confusion}):
        cells = [
            ", ".join(f"{'right' if first == cause else first} {count}" for first, count in counts)
            for counts in (
                sorted(score.confusion.get(cause, {}).items()) for score in scores.values()
            )
        ]
        table.add_row(*(Text(printable(cell)) for cell in (cause, *cells)))
    return table


def _cell(value: object) -> str:
    return f"{value:.1%}" if isinstance(value, float) else str(value or "-")
