"""Joins a prompt that is spread over several columns, and reports the columns that are not sent."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from stallscope.errors import InputError
from stallscope.load.datasets import columns

_LETTERS = tuple("abcdefghij")
# Beside a whole prompt, these columns may just as well hold its answer.
_VAGUE = ("text", "content", "message")
_QUESTIONS = ("question", "instruction", "query")
# A column whose cells are shorter than this is taken for labels.
_MIN_PASSAGE_CHARS = 80

Cells = Mapping[str, object]


def with_parts(cells: Cells, name: str, prompt: str) -> str:
    """Joins `prompt`, which is from the column `name`, with the row's other parts."""
    before, after = part_columns(tuple(cells), name)
    if not (before or after):
        return prompt
    whole = name in (*columns.WHOLE_PROMPT, *columns.CONVERSATION)

    def texts(names: Sequence[str]) -> Iterator[str]:
        for other in names:
            text = as_text(cells[other])
            # Skip repeats: a dataset may keep a finished prompt's parts, as Alpaca does with
            # `text`.
            if not ((whole and text in prompt) or (other in _VAGUE and _repeats(text, prompt))):
                yield text

    return "\n\n".join(filter(None, [*texts(before), prompt, *texts(after)]))


@lru_cache(maxsize=256)
def part_columns(names: tuple[str, ...], prompt: str) -> tuple[list[str], list[str]]:
    """The columns that go before the column `prompt`, and those that go after it."""
    others = [name for name in names if name != prompt]
    before = [name for name in others if columns.BEFORE.fullmatch(name)]
    after = [name for name in others if columns.AFTER.fullmatch(name)]
    if {"a", "b", "c"} <= set(others):
        after += [name for name in others if name in _LETTERS]
    if prompt in _QUESTIONS:
        before += [name for name in others if name in _VAGUE]
    if prompt not in columns.CONVERSATION:
        before = ["instruction"] * ("instruction" in others) + before
        after = [name for name in others if name in ("question", "query")] + after
    return ([], before + after) if prompt == "instruction" else (before, after)


def as_text(value: object) -> str:
    """A list or an object gives a line for each of its values."""
    lines, pending = [], [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += reversed(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            lines.append(str(item))
    return "\n".join(lines)


class Unsent:
    """Adds up the text of columns that were not sent. `chosen`: the user named those to send."""

    def __init__(self, chosen: bool) -> None:
        self._chosen = chosen
        self._chars = Counter[str]()
        self._rows = self._sent_chars = 0
        self._prompt, self._only_numbers = "", True

    def add(self, cells: Cells, sent: str) -> None:
        if not self._rows:
            self._prompt = columns.first_of(cells, (*columns.CONVERSATION, *columns.PROMPT)) or ""
        self._rows += 1
        self._sent_chars += len(sent)
        self._only_numbers &= sent.isdecimal()
        for name in _may_be_parts(tuple(cells)):
            if columns.MEDIA.fullmatch(name) and cells[name] and not self._chosen:
                raise InputError(
                    f"{name} is part of the prompt, and can be sent only in a request body; "
                    f"to send the text alone, give --column {self._prompt}"
                )
            text = as_text(cells[name]).strip()
            if (" " in text or len(text) >= _MIN_PASSAGE_CHARS) and not _repeats(text, sent):
                self._chars[name] += len(text)

    def names(self) -> tuple[str, ...]:
        """Call it after the last row. Raises InputError if it is unclear what the prompt is."""
        prompt = self._prompt
        if prompt and not self._chosen:
            if self._only_numbers:
                raise InputError(
                    f"{prompt} holds only numbers. If they are lengths, call it input_tokens; "
                    f"if they are prompts, give --column {prompt}"
                )
            enough = max(self._sent_chars, _MIN_PASSAGE_CHARS * self._rows)
            for name, chars in self._chars.most_common():
                if chars > enough and (prompt in columns.PROMPT[3:] or name in columns.PROMPT):
                    raise InputError(
                        f"{name[:80]} holds more text than {prompt}, and may be part of the "
                        f"prompt; give --column {name[:80]},{prompt} to send both, or --column "
                        f"{prompt}"
                    )
        return tuple(name[:80] for name, _ in self._chars.most_common(8))


@lru_cache(maxsize=256)
def _may_be_parts(names: tuple[str, ...]) -> list[str]:
    taken = columns.KNOWN.difference(columns.PROMPT, columns.SYSTEM)
    return [name for name in names if name not in taken and not columns.NOT_PROMPT.search(name)]


def _repeats(text: str, prompt: str) -> bool:
    """Whether either contains the other. A short question may occur in its passage by chance."""
    opening = prompt.partition("\n\n")[0]
    return text in prompt or (len(opening.split()) > 2 and opening in text)
