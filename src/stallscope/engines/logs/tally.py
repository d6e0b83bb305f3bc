"""Sums of what an engine logs while it serves, in flat memory."""

from collections import Counter

from stallscope.run.startup import Level, Reports, Timings

_FULL_KV = 0.9


class _Gauge:
    def __init__(self) -> None:
        self.count, self._sum, self._max = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count, self._sum, self._max = self.count + 1, self._sum + value, max(self._max, value)

    def level(self) -> Level:
        return Level(self._sum / max(self.count, 1), self._max)


class Tally:
    def __init__(self) -> None:
        self.preemptions = self.compiles = 0
        self.prefix_hit_share: float | None = None
        self.tokens: Counter[str] = Counter()
        self._lines = self._queued = self._queued_on_full_kv = self._requests = 0
        self._running, self._waiting, self._kv = _Gauge(), _Gauge(), _Gauge()
        self._output, self._prompt = _Gauge(), _Gauge()
        self._prefill_s = self._decode_s = 0.0

    def report(
        self, running: int, waiting: int, kv: float, output: float, prompt: float | None = None
    ) -> None:
        """`output` and `prompt` are in tokens a second."""
        self._lines += 1
        if not (running or waiting or output or prompt):
            return
        self._queued += waiting > 0
        self._queued_on_full_kv += waiting > 0 and kv >= _FULL_KV
        self._running.add(running)
        self._waiting.add(waiting)
        self._kv.add(kv)
        self._output.add(output)
        if prompt is not None:
            self._prompt.add(prompt)

    def prefill(self, seconds: float, tokens: int) -> None:
        self._prefill_s += seconds
        self.tokens["prompt"] += tokens

    def decode(self, seconds: float, tokens: int) -> None:
        self._requests += 1
        self._decode_s += seconds
        self.tokens["output"] += tokens

    def reports(self) -> Reports | None:
        if not self._lines:
            return None
        return Reports(
            count=self._lines,
            busy=self._running.count,
            queued=self._queued,
            queued_on_full_kv=self._queued_on_full_kv,
            running=self._running.level(),
            waiting=self._waiting.level(),
            kv_usage=self._kv.level(),
            output_tokens_per_s=self._output.level(),
            prompt_tokens_per_s=self._prompt.level() if self._prompt.count else None,
        )

    def timings(self) -> Timings | None:
        if not self._requests:
            return None
        prompt, output = self.tokens["prompt"], self.tokens["output"]
        return Timings(self._requests, prompt, self._prefill_s, output, self._decode_s)
