"""Spans of time in which it is known what steps an engine took."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stallscope.signals.series import Columns, Floats, Ints


@dataclass(frozen=True)
class Steps(Columns):
    """Each row is `count` like steps in a window, in order. `prompts` end with a first token.

    `context` is the tokens of all its `batch` sequences, and `tokens` those that it prefills.
    Of those, `small` are in small passes.
    A row that is `ahead` counts only in an engine that schedules a step before the last one ends.
    """

    window: Ints
    count: Floats
    batch: Floats
    context: Floats
    tokens: Floats
    pairs: Floats
    prompts: Floats
    small: Floats
    ahead: Floats


@dataclass(frozen=True)
class Windows:
    """One that begins as a request is sent holds its way in and out, and has its `sent_tokens`.

    `sent_beside` counts the other requests that were sent at once with that one.
    """

    end_s: Floats
    length_s: Floats
    sent_tokens: Floats
    sent_beside: Floats
    steps: Steps
    # Their times are the client's, and so include the API server's.
    at_client: bool = False

    def __len__(self) -> int:
        return len(self.end_s)

    def total(self, each: Floats) -> Floats:
        return np.bincount(self.steps.window, each, len(self)).astype(float)

    @property
    def prefills(self) -> Floats:
        """The rows with a prefill."""
        return self.total((self.steps.tokens > 0).astype(float))

    @property
    def overlapping(self) -> Floats:
        """1 for a window of one request's first token, whose time other windows have too."""
        return self.total(self.steps.ahead).clip(max=1)

    @staticmethod
    def of_rows(
        windows: list[list[float]], steps: list[list[float]], at_client: bool = False
    ) -> "Windows":
        window, *columns = np.array(steps, float).reshape(-1, 9).T
        end_s, length_s, tokens, beside = np.array(windows, float).reshape(-1, 4).T
        return Windows(
            end_s, length_s, tokens, beside, Steps(window.astype(np.int64), *columns), at_client
        )

    @staticmethod
    def joined(parts: Sequence["Windows"]) -> "Windows":
        firsts = np.cumsum([0, *map(len, parts)])
        steps = [replace(p.steps, window=p.steps.window + firsts[n]) for n, p in enumerate(parts)]
        columns = [[p.end_s, p.length_s, p.sent_tokens, p.sent_beside] for p in parts]
        end_s, length_s, tokens, beside = np.concatenate(columns, axis=1)
        return Windows(
            end_s, length_s, tokens, beside, Steps.concatenate(steps), parts[0].at_client
        )

    def thinned(self, most: int) -> "Windows":
        # Odd, since two kinds of window may take turns.
        every = -(-len(self) // most) | 1
        steps = self.steps.where(self.steps.window % every == 0)
        return Windows(
            self.end_s[::every],
            self.length_s[::every],
            self.sent_tokens[::every],
            self.sent_beside[::every],
            replace(steps, window=steps.window // every),
            self.at_client,
        )
