"""Reads the events of one response, and emits a chunk for each that has tokens."""

from dataclasses import dataclass

from stallscope.load.wire.events import Choice, Event
from stallscope.run.tables import UNKNOWN, Chunk, Emit, TokenSource

_ABORTS = ("abort", "error")


@dataclass(slots=True)
class _Sequence:
    tokens: int = 0
    finished: bool = False
    # The server has sent a running count of this choice's tokens.
    counted: bool = False


class Answer:
    """`text` collects the first choice's text if `keep_text`, and is never stored."""

    def __init__(self, request: int, emit: Emit, *, keep_text: bool = False) -> None:
        self.tokens = self.reasoning_tokens = 0
        self.aborted = False
        self.latest_ns = self.answer_ns = UNKNOWN
        self.prompt_tokens = self.cached_tokens = UNKNOWN
        self.prefill_ns = self.decode_ns = UNKNOWN
        self.draft_tokens = self.accepted_tokens = UNKNOWN
        self.text: list[str] = []
        self._request, self._emit, self._keep_text = request, emit, keep_text
        self._sequences: dict[int, _Sequence] = {}
        self._listed = self._reasoned = self._in_think_tags = False
        self._totals = self._largest_total = self._sum_of_totals = 0

    @property
    def finished(self) -> bool:
        return bool(self._sequences) and all(s.finished for s in self._sequences.values())

    @property
    def choices(self) -> int:
        return len(self._sequences)

    @property
    def is_plain_text(self) -> bool:
        """Whether `text` holds all that the server generated."""
        return self.choices == 1 and not self._reasoned and bool(self.text)

    @property
    def hidden_tokens(self) -> int:
        """Reasoning that only the last count showed."""
        counted = any(sequence.counted for sequence in self._sequences.values())
        return 0 if self._reasoned or counted else self.reasoning_tokens

    def count(self) -> tuple[int, TokenSource]:
        """The output tokens of all choices, by the best measure that the stream offered."""
        if self._totals == self.choices > 1 and self._largest_total < self.tokens:
            return self._sum_of_totals, TokenSource.SERVER
        if self._totals:
            return self._largest_total, TokenSource.SERVER
        if any(sequence.counted for sequence in self._sequences.values()):
            return self.tokens, TokenSource.SERVER
        if self._listed:
            return self.tokens, TokenSource.TOKEN_LISTS
        return UNKNOWN, TokenSource.CHUNKS

    def read(self, event: Event, time_ns: int) -> None:
        counted = self._read_counts(event) if event.usage or event.timings or event.metrics else 0
        choices = event.choices
        if choices and len(choices) == 1:
            self._read_choice(choices[0], counted, time_ns)
            return
        for choice in choices or ():
            self._read_choice(choice, 0, time_ns)
        self._note_total(counted)
        # SGLang sends nothing for a token without text, so last ones show only in the total.
        if len(self._sequences) == 1 and (only := self._sequences.get(0)) and only.counted:
            self._add(only, 0, counted - only.tokens, time_ns)

    def _read_choice(self, choice: Choice, counted: int, time_ns: int) -> None:
        index = choice.index or 0
        if (sequence := self._sequences.get(index)) is None:
            sequence = self._sequences[index] = _Sequence()
        text, other = choice.text, None
        if (delta := choice.delta) is not None:
            if type(delta.content) is str:
                text = delta.content
            if not text:
                other = delta.content or delta.tool_calls or delta.function_call or delta.refusal
                if not other and (delta.reasoning or delta.reasoning_content):
                    self._reasoned = other = True
        if self.answer_ns == UNKNOWN and self._is_answer(text, other):
            self.answer_ns = time_ns
        if self._keep_text and text and not index:
            self.text.append(text)
        if choice.finish_reason:
            sequence.finished = True
            self.aborted |= choice.finish_reason in _ABORTS
        last = counted > 0 and sequence.finished and not sequence.counted
        if last and (self.tokens or self.reasoning_tokens):
            # A total at the end says nothing of when its tokens came.
            self._note_total(counted)
            counted = 0
        if counted > 0:
            sequence.counted = True
            added = counted - sequence.tokens
        elif (choice.logprobs or choice.token_ids) and (added := _listed_tokens(choice)):
            self._listed = True
        else:
            added = 1 if text or other else 0
        self._add(sequence, index, added, time_ns)

    def _add(self, sequence: _Sequence, index: int, added: int, time_ns: int) -> None:
        if added > 0:
            sequence.tokens += added
            self.tokens += added
            self.latest_ns = time_ns
            self._emit(Chunk(self._request, time_ns, added, index))

    def _is_answer(self, text: str | None, other: object) -> bool:
        """Reasoning comes in a field of its own, or between tags from a server with no parser."""
        if not text:
            return bool(other) and other is not True
        if text.lstrip().startswith("<think>"):
            self._reasoned = self._in_think_tags = True
        if self._in_think_tags:
            _, closed, text = text.partition("</think>")
            self._in_think_tags = not closed
        return bool(text.strip()) or not self._reasoned

    def _note_total(self, counted: int) -> None:
        if counted > 0:
            self._totals += 1
            self._sum_of_totals += counted
            self._largest_total = max(self._largest_total, counted)

    def _read_counts(self, event: Event) -> int:
        """The server's count of output tokens so far, or 0 if this event has none."""
        counted = 0
        if timings := event.timings:
            counted = timings.predicted_n or 0
            self.prefill_ns = _to_ns(timings.prompt_ms)
            self.decode_ns = _to_ns(timings.predicted_ms)
            if timings.draft_n:
                self.draft_tokens = timings.draft_n
                self.accepted_tokens = timings.draft_n_accepted or 0
        if metrics := event.metrics:
            self.prefill_ns = _to_ns(metrics.time_to_first_token_ms)
            self.decode_ns = _to_ns(metrics.generation_time_ms)
        if usage := event.usage:
            counted = usage.completion_tokens or counted
            self.prompt_tokens = usage.prompt_tokens or self.prompt_tokens
            if (details := usage.prompt_tokens_details) and details.cached_tokens is not None:
                self.cached_tokens = details.cached_tokens
            if output := usage.completion_tokens_details:
                self.reasoning_tokens = max(output.reasoning_tokens or 0, 0)
        return counted


def _listed_tokens(choice: Choice) -> int:
    logprobs = choice.logprobs
    return len(choice.token_ids or (logprobs and (logprobs.content or logprobs.tokens)) or ())


def _to_ns(millis: float | None) -> int:
    return UNKNOWN if millis is None or millis < 0 else round(millis * 1e6)
