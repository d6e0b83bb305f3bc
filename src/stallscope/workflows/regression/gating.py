"""The Python API of `gate`: short blocks on two servers in turn, until the verdict is settled."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

from stallscope.comparison import sentences
from stallscope.comparison.intervals import Estimate, at_any_look
from stallscope.comparison.metrics import METRICS, Served, criterion_of
from stallscope.comparison.regression_results import Gate, GateVerdict
from stallscope.comparison.results import Ratio
from stallscope.comparison.stages import CONFIDENCE, ratio_of
from stallscope.comparison.verdict import SAME_ANSWERS
from stallscope.engines.address import Address
from stallscope.engines.api_keys import server_address
from stallscope.errors import InputError, ServerError
from stallscope.experiments.commands import GivenCommand, program_of, read_command
from stallscope.experiments.edits import Command
from stallscope.launch.cleanup import temporary_folder
from stallscope.launch.log import private_log
from stallscope.launch.server import DEFAULT_READY_TIMEOUT_S, check_launch, launched
from stallscope.load.options import Load, PathLike, listed
from stallscope.run.reader import read_run
from stallscope.signals.requests import read_requests
from stallscope.units import counted
from stallscope.workflows.pages import with_markdown_and_page
from stallscope.workflows.recording import record

_OUTPUT_TOKENS = 16
_BLOCK_S = 2.0


class _NoStart(ServerError):
    pass


class _Failing(ServerError):
    pass


@dataclass
class _Side:
    name: str
    address: Address
    command: Command | None
    figures: list[float] = field(default_factory=list)
    tokens: float = 0.0


def gate(
    a: str,
    b: str,
    load: Load | None = None,
    *,
    start_a: GivenCommand | None = None,
    start_b: GivenCommand | None = None,
    metric: str = "e2e_ms",
    detect: float = 10.0,
    time_budget: float = 180.0,
    ready_timeout: float | None = None,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    announce: Callable[[str], None] | None = None,
) -> Gate:
    """Say whether the server at `b` is slower than that at `a`. It passes only once a slowdown of
    `detect` percent is ruled out.

    `load` is one block. `start_a` and `start_b` are commands that start the servers; with one URL
    for both, each block has a start of its own. `time_budget` leaves out their first starts.
    """
    if not 0 < detect <= 100:
        raise InputError("--detect must be a percentage above 0, up to 100")
    if not 0 < time_budget < math.inf:
        raise InputError("--time-budget must be a number of seconds above 0")
    sides = [
        _Side(
            name,
            server_address(url, api_key, headers, ca_file),
            None if given is None else read_command(f"--start-{name.lower()}", given),
        )
        for name, url, given in (("A", a, start_a), ("B", b, start_b))
    ]
    with temporary_folder() as scratch:
        gating = _Gating(
            sides,
            _block_of(load or Load()),
            criterion_of(metric, detect).metric,
            detect / 100,
            ready_timeout or DEFAULT_READY_TIMEOUT_S,
            Path(scratch, "block"),
        )
        result = gating.run(time_budget, announce or (lambda line: None))
    return with_markdown_and_page(result, Path(out), html) if out else result


def _block_of(load: Load) -> Load:
    """By default one round of short answers, since a machine's speed drifts within seconds."""
    if len(listed(load.concurrency)) > 1 or len(listed(load.rate)) > 1 or load.find_max_rate:
        raise InputError("a gate takes one load; run it again for each further one")
    if not (load.output_tokens or load.dataset or load.mix):
        load = replace(load, output_tokens=_OUTPUT_TOKENS)
    if load.requests or load.duration:
        return load
    if load.rate:
        return replace(load, duration=_BLOCK_S)
    return replace(load, requests=listed(load.concurrency)[0] or 1)


@dataclass
class _Gating:
    sides: list[_Side]
    block: Load
    metric: str
    detect: float
    ready_timeout_s: float
    scratch: Path
    began_s: float = 0.0

    def run(self, budget_s: float, announce: Callable[[str], None]) -> Gate:
        one, other = self.sides
        in_turns = (one.address.host, one.address.port) == (other.address.host, other.address.port)
        in_turns &= bool(one.command or other.command)
        if in_turns and not (one.command and other.command):
            raise InputError("with one URL for both servers, give both --start-a and --start-b")
        self.began_s = time.monotonic()
        try:
            with ExitStack() as stack:
                for side in () if in_turns else self.sides:
                    stack.enter_context(self._serving(side))
                self.began_s = time.monotonic()
                number = 0
                while True:
                    number += 1
                    # In the order AB BA, so that a steady drift cancels.
                    for side in self.sides[:: 1 if number % 2 else -1]:
                        with self._serving(side) if in_turns else ExitStack():
                            side.figures.append(self._measure(side))
                    took_s = time.monotonic() - self.began_s
                    result = self._judge()
                    if result.verdict != "inconclusive" or took_s * (1 + 1 / number) > budget_s:
                        return result
                    if number.bit_count() == 1 and result.ratio:
                        announce(
                            f"After {counted(number, 'pair')}: {sentences.change(result.ratio)}"
                        )
        except _NoStart as error:
            return self._ended("no-start", f"B cannot be judged: {error}.")
        except _Failing as error:
            return self._ended("failing", f"B's requests fail: {error}.")

    @contextmanager
    def _serving(self, side: _Side) -> Iterator[None]:
        """Started if it has a command, and warmed up by one block."""
        with ExitStack() as stack:
            try:
                if side.command:
                    log = stack.enter_context(private_log("server"))
                    self._check(side, side.command)
                    ready = launched(side.command, side.address, log, self.ready_timeout_s)
                    stack.enter_context(ready)
            except ServerError as error:
                raise (_NoStart(str(error)) if side.name == "B" else error) from None
            self._measure(side)
            yield

    def _check(self, side: _Side, command: Command) -> None:
        """Under `git bisect run`, a build that failed leaves no program."""
        if side.name == "B" and not shutil.which(program_of(command)):
            raise ServerError(f"there is no program {program_of(command)}")
        check_launch(command, side.address, self.ready_timeout_s)

    def _measure(self, side: _Side) -> float:
        shutil.rmtree(self.scratch, ignore_errors=True)
        failed = _Failing if side.name == "B" else ServerError
        try:
            load = replace(self.block, warmup=0)
            recording = record(side.address, load, None, out=self.scratch, progress=None)
        except ServerError as error:
            # One that never answered was not tested.
            raise (failed if side.tokens else ServerError)(f"{side.name}: {error}") from None
        if recording.failure or not recording.succeeded:
            raise failed(f"{side.name}: {recording.failure or 'no request ended'}")
        sent = read_requests(read_run(self.scratch))[0].load()
        served = Served.of(sent.where(sent.ok), not self.block.rate)
        if not (figure := METRICS[self.metric].value(served)) > 0:
            raise InputError(f"this load gives no {self.metric}; choose another --metric")
        side.tokens += float(served.tokens.mean())
        return figure

    def _judge(self) -> Gate:
        (one, other), sign = self.sides, -1 if METRICS[self.metric].more_is_better else 1
        logs = [math.log(b / a) for a, b in zip(one.figures, other.figures, strict=True)]
        found, edge = at_any_look(logs, CONFIDENCE), math.log1p(self.detect)
        change = f"{self.metric} {sentences.change(self._ratio(found))}"
        low, high = sorted(sign * (x or 0.0) for x in (found.low, found.high))
        percent = f"{self.detect:.0%}"
        if max(one.tokens, other.tokens) > SAME_ANSWERS * min(one.tokens, other.tokens):
            unfair = "The answers differ in length, so this is no fair comparison."
            return self._ended("inconclusive", unfair, found)
        if found.low is not None and low > 0 and sign * found.value > edge / 2:
            return self._ended("slower", f"B is slower: {change}.", found)
        if found.low is not None and high < edge:
            return self._ended("pass", f"A slowdown of {percent} is ruled out: {change}.", found)
        return self._ended(
            "inconclusive",
            f"A slowdown of {percent} is neither shown nor ruled out: {change}. Raise "
            "--time-budget, or shorten the blocks.",
            found,
        )

    def _ratio(self, found: Estimate) -> Ratio:
        return ratio_of(found, geometric_mean(self.sides[0].figures))

    def _ended(self, verdict: GateVerdict, summary: str, found: Estimate | None = None) -> Gate:
        return Gate(
            a=self.sides[0].address.url,
            b=self.sides[1].address.url,
            verdict=verdict,
            summary=summary,
            metric=self.metric,
            detect=self.detect,
            ratio=self._ratio(found) if found else None,
            pairs=min(len(side.figures) for side in self.sides),
            seconds=time.monotonic() - self.began_s,
            warnings=(),
        )
