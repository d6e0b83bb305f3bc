"""How a router shared the load out."""

from dataclasses import dataclass

from scipy.special import chdtrc

from stallscope.signals.series import Floats, ratio

_UNEVEN = 1.25
_P_VALUE = 0.01


@dataclass(frozen=True)
class Routing:
    """For each replica: how many requests it got, and the seconds that they spent in it."""

    requests: Floats
    seconds: Floats

    @property
    def follows_load(self) -> bool:
        """It evens out the requests in flight and not their number, as least_conn does."""
        return _variation(self.seconds) < _variation(self.requests) / 2

    @property
    def overloaded(self) -> int | None:
        """The replica that got more than its share, by more than chance, and held more too.

        A slow replica holds more of the requests in flight, but it is never sent more for that.
        """
        most, even = int(self.requests.argmax()), self.requests.mean()
        chi_squared = float(ratio(((self.requests - even) ** 2).sum(), even))
        sent_more = self.requests[most] >= _UNEVEN * even or self.requests.min() == 0
        held_more = self.seconds[most] >= _UNEVEN * self.seconds.mean() or self.seconds.min() == 0
        unlikely = len(self.requests) > 1 and chdtrc(len(self.requests) - 1, chi_squared) < _P_VALUE
        return most if sent_more and held_more and unlikely else None


def _variation(values: Floats) -> float:
    return float(ratio(values.std(), values.mean()))
