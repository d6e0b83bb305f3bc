"""The tuning workers on a cluster: one on each GPU that Ray has free."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar, cast

from stallscope.errors import InputError
from stallscope.fleet.cluster import START_S, Actor, LostError, free_gpus, joined, own_address
from stallscope.tuning.supervisor import WorkerLost
from stallscope.tuning.worker.protocol import Open, Opened, Request
from stallscope.workflows.tuning.workers import Workers, worker_here

T = TypeVar("T")

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# A worker that crashed is started again before it answers.
_RESTART_S = 660.0
_CLOSE_S = 10.0


class Tuner:
    def __init__(self) -> None:
        self._stack = ExitStack()

    def name(self) -> str:
        return f"GPU {os.environ.get(_VISIBLE, '')} of {own_address()}"

    def open(self, opening: Open, python: str, launch: Sequence[str]) -> Opened:
        # The GPU is Ray's choice, whatever the server's command says.
        launch = [word for word in launch if not word.startswith(f"{_VISIBLE}=")]
        workers = self._stack.enter_context(worker_here(opening, python, launch))
        self._worker = workers.each[0]
        return workers.opened

    def ask(self, request: Request, kind: type, patience_s: float) -> object:
        try:
            return self._worker.ask(request, kind, patience_s)
        except WorkerLost as lost:
            return lost

    def close(self) -> None:
        self._stack.close()


class _Remote:
    def __init__(self) -> None:
        self.actor, self.name, self._closed = Actor(None, Tuner, gpus=1), "A GPU", False

    def ask(self, request: Request, kind: type[T], patience_s: float) -> T:
        try:
            if self._closed:
                raise LostError("the search has ended")
            call = self.actor.call(Tuner.ask, request, kind, patience_s)
            answer = call.result(patience_s + _RESTART_S, lambda: self._closed)
        except LostError as lost:
            raise InputError(f"{self.name} is gone: {lost}") from None
        if isinstance(answer, WorkerLost):
            raise answer
        return cast(T, answer)

    def close(self) -> None:
        self._closed = True
        with suppress(LostError):
            self.actor.call(Tuner.close).result(_CLOSE_S)
        self.actor.end()


@contextmanager
def workers_on(
    ray: str, most: int | None, opening: Open, python: str, launch: Sequence[str]
) -> Iterator[Workers]:
    with joined(ray), ExitStack() as stack:
        if not (free := free_gpus()):
            raise InputError(
                "Ray has no GPU free, and tuning takes none that a server has reserved"
            )
        remotes = [_Remote() for _ in range(min(most or free, free))]
        for remote in remotes:
            stack.callback(remote.close)
        yield _largest_uniform_group(_open(remotes, opening, python, launch))


def _open(
    remotes: list[_Remote], opening: Open, python: str, launch: Sequence[str]
) -> dict[_Remote, Opened | str]:
    """Each worker's state, or why it did not open."""
    results: dict[_Remote, Opened | str] = {}
    calls = {}
    for remote in remotes:
        try:
            remote.actor.started.result(START_S)
            remote.name = remote.actor.call(Tuner.name).result(START_S)
            calls[remote] = remote.actor.call(Tuner.open, opening, python, launch)
        except (LostError, InputError) as error:
            results[remote] = str(error)
    for remote, call in calls.items():
        try:
            results[remote] = call.result(_RESTART_S)
        except (LostError, InputError) as error:
            results[remote] = str(error)
    return results


def _largest_uniform_group(results: dict[_Remote, Opened | str]) -> Workers:
    """A table holds for one kind of GPU and one engine: that of which there are most."""
    opened = {remote: one for remote, one in results.items() if isinstance(one, Opened)}
    if not opened:
        remote, reason = next(iter(results.items()))
        raise InputError(f"{remote.name}: {reason}")
    kinds = [(one.target, one.defaults) for one in opened.values()]
    kind = max(kinds, key=kinds.count)
    chosen = [remote for remote, own in zip(opened, kinds, strict=True) if own == kind]
    notes = []
    for remote, result in results.items():
        if remote not in chosen:
            remote.close()
            reason = result if isinstance(result, str) else "it has another GPU model or engine"
            notes.append(f"{remote.name} is left out: {reason}.")
    return Workers(opened[chosen[0]], chosen, notes)
