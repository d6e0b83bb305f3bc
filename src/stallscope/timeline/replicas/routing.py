"""How a router shared the load out."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from stallscope.signals.series import Floats, Ints, ratio

_UNEVEN = 1.25
_P_VALUE = 0.02
# A router that goes by load seldom passes over an emptier replica, and evens out those in flight.
_BLIND_SHARE, _HOLDS_FEWER = 0.2, 0.7


@dataclass(frozen=True)
class Routing:
    """For each replica: how many requests it got, and the seconds that they spent in it.

    `weights` are the user's. `blind_share` of the requests went past a replica that held fewer.
    """

    requests: Floats
    seconds: Floats
    weights: Floats | None = None
    blind_share: float = 0.0

    def allowance(self, place: int) -> float:
        """How much slower a replica may be on purpose, by the user's weights or the router's."""
        if self.weights is not None and np.ptp(self.weights):
            return float(self.weights.max() / self.weights[place])
        got, held = (
            ratio(each[place], np.median(np.delete(each, place)))
            for each in (self.requests, self.seconds)
        )
        fixed = self.blind_share >= _BLIND_SHARE or held < _HOLDS_FEWER
        return float(1 / got) if fixed and 0 < got * _UNEVEN <= 1 else 1.0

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
        if self.weights is not None and np.ptp(self.weights):
            sent_more = (
                self.requests[most] >= _UNEVEN * even * self.weights[most] / self.weights.mean()
            )
        unlikely = len(self.requests) > 1 and chdtrc(len(self.requests) - 1, chi_squared) < _P_VALUE
        return most if sent_more and held_more and unlikely else None


def blind_share(replica: Ints, sent_s: Floats, end_s: Floats) -> float:
    """Of the requests, those that were sent to a replica while another held fewer."""
    places = np.unique(replica)
    held = np.array(
        [
            np.searchsorted(np.sort(sent_s[own]), sent_s)
            - np.searchsorted(np.sort(end_s[own]), sent_s)
            for own in replica == places[:, None]
        ]
    )
    chosen = held[np.searchsorted(places, replica), np.arange(len(replica))]
    return float(np.mean(chosen > held.min(axis=0)))


def _variation(values: Floats) -> float:
    return float(ratio(values.std(), values.mean()))
