"""How a slow period differs from normal ones: in its work, and in what that work cost."""

from dataclasses import dataclass
from functools import cached_property

from stallscope.signals.scrapes import Period, over
from stallscope.timeline.history.normal import Normal
from stallscope.timeline.preemption import KV_FULL

# From this factor on, traffic or a prompt's length is more than it was.
MORE = 1.25

_LONGER_CONTEXTS = 1.5
_OFTEN_PREEMPTED = 0.05


@dataclass(frozen=True)
class Change:
    """`full_kv_share` is that of the waiting requests which met a full KV cache.

    With an `onset`, the engine's slowness is that of the period's beginning.
    """

    now: Period
    normal: Normal
    full_kv_share: float
    onset: "Change | None" = None

    @property
    def usual(self) -> Period:
        return self.normal.usual

    @cached_property
    def like(self) -> Period:
        """The normal periods whose traffic is nearest."""
        return self.normal.like(self.now)

    @property
    def traffic(self) -> float:
        """Output tokens a second, over the usual."""
        return self._rate_over(self.usual)

    @property
    def is_beyond_normal(self) -> bool:
        return self._rate_over(self.like) >= MORE

    @property
    def prefill_growth(self) -> float:
        """Computed prompt tokens for each request, or else each output token, over the usual."""
        now, usual = (
            over(one.computed_tokens, one.requests or one.tokens) for one in (self.now, self.usual)
        )
        return over(now, usual) or 1.0

    @property
    def more_prefill_s(self) -> float:
        """The engine's seconds in prefill beyond those of the usual prompts."""
        now, usual = self.now, self.usual
        if now.per_s(now.computed_tokens) < MORE * usual.per_s(usual.computed_tokens):
            return 0.0
        return min(now.prefill_s * max(1 - 1 / self.prefill_growth, 0), now.length_s)

    @property
    def missed_tokens(self) -> float:
        """Prompt tokens that the cache would normally have had. Other clients' new prompts lower
        the share of hits too, but not their rate."""
        now, usual = self.now, self.usual
        hits, usual_hits = (one.prompt_tokens - one.computed_tokens for one in (now, usual))
        by_request = over(usual_hits, usual.requests) * now.requests
        by_share = over(usual_hits, usual.prompt_tokens) * now.prompt_tokens
        length = over(
            over(now.prompt_tokens, now.requests), over(usual.prompt_tokens, usual.requests)
        )
        if length >= MORE or MORE * now.per_s(hits) > usual.per_s(usual_hits):
            return 0.0
        return max(min(by_request, by_share) - hits, 0)

    @property
    def choices(self) -> float:
        return over(*(over(one.choices, one.choosers) for one in (self.now, self.usual)))

    @property
    def fewer_accepted(self) -> float:
        """The usual tokens of a sequence in a step, over those now."""
        return over(*(over(one.tokens, one.sequences) for one in (self.usual, self.now)))

    @property
    def lacks_kv(self) -> bool:
        now = self.now
        return now.preemptions >= max(_OFTEN_PREEMPTED * now.requests, 2) or (
            self.full_kv_share >= 0.5 and now.queue_s >= (1 - KV_FULL) * now.total_s
        )

    @property
    def least_slowness(self) -> float:
        """Its steps over normal ones, with the most that the batch and prompts can explain."""
        return (self.onset or self)._slowness(1.0)

    @property
    def slowness(self) -> float:
        return self._slowness(1.0 if self.is_beyond_normal else 0.5)

    def _slowness(self, batch_cost: float) -> float:
        now, like = self.now, self.like
        each_s = like.token_s / like.batch
        if not self.is_beyond_normal:
            each_s = min(each_s, self.normal.sequence_s)
        contexts = over(*(over(one.kv_s, one.running_s) for one in (now, self.usual)))
        batch = now.batch * (contexts if contexts >= _LONGER_CONTEXTS else 1)
        step_s = like.token_s + batch_cost * each_s * max(batch - like.batch, 0)
        stalled_s = self.more_prefill_s * max(now.per_s(now.running_s) - 1, now.batch)
        # The time for which a request was preempted is in its gaps, but in no step.
        took_s = min(now.decode_s, now.length_s * now.batch) if now.preemptions else now.decode_s
        return over(took_s, now.tokens * step_s + stalled_s)

    def _rate_over(self, other: Period) -> float:
        return over(self.now.per_s(self.now.tokens), other.per_s(other.tokens))
