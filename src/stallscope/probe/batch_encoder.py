"""Run-length encodes each sequence's place in the batch: most steps repeat the one before."""

from collections.abc import Callable, Collection, Mapping, Sized

from stallscope.run.probe_tables import BatchMember


class BatchEncoder:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._closed: list[BatchMember] = []
        # For each sequence: its tokens per step and whether it prefills, and the run's first step.
        self._open: dict[int, tuple[tuple[int, bool], int]] = {}
        self._next_step = 0
        self._decoding: dict[int, tuple[int, bool]] = {}

    def add_step(
        self,
        step: int,
        tokens: Mapping[str, int],
        drafts: Mapping[str, Sized],
        prefilling: Collection[str],
        number_of: Callable[[str], int],
    ) -> tuple[int, int]:
        """Returns the step's prefill and decode tokens. Draft tokens count as decode."""
        if step != self._next_step:
            self._update_runs({})
        shares = {
            number_of(name): (count, name in prefilling or count > 1 + len(drafts.get(name, ())))
            for name, count in tokens.items()
        }
        self._next_step = step
        self._update_runs(shares)
        self._next_step += 1
        total, prefill = (
            sum(tokens.values()),
            sum(n for n, is_prefill in shares.values() if is_prefill),
        )
        self._decoding = shares if not prefill and total == len(tokens) else {}
        return prefill, total - prefill

    def repeat(self, step: int) -> int:
        """The same sequences decode a token again. Returns how many, or 0 if steps were lost."""
        if step != self._next_step:
            return 0
        if not self._open:
            self._update_runs(self._decoding)
        self._next_step += 1
        return len(self._decoding)

    def close(self) -> list[BatchMember]:
        self._update_runs({})
        closed, self._closed = self._closed, []
        return closed

    def _update_runs(self, shares: dict[int, tuple[int, bool]]) -> None:
        for sequence, (share, first) in list(self._open.items()):
            if shares.get(sequence) != share:
                self._closed.append(
                    BatchMember(self._pid, sequence, first, self._next_step - first, *share)
                )
                del self._open[sequence]
        for sequence in shares.keys() - self._open.keys():
            self._open[sequence] = shares[sequence], self._next_step
