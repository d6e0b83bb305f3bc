"""The finding of a load that was turned away. It needs no timeline, and no request's success."""

from stallscope.causes.base.evidence import RateLimitEvidence
from stallscope.causes.base.registry import detect_all
from stallscope.diagnosis.rank import Ranked, Ranking
from stallscope.diagnosis.results import Finding, findings_of
from stallscope.engines.catalogue import advice_for
from stallscope.run.reader import Run
from stallscope.signals.rate_limits import find_rate_limits
from stallscope.signals.requests import Requests
from stallscope.signals.series import ratio
from stallscope.whatif.gains import Gain

_NO_GAIN = Gain(1.0, 1.0, 1.0, 1.0)


def rate_limit_findings(run: Run, sent: Requests) -> tuple[Finding, ...]:
    if not (limits := find_rate_limits(run, sent)):
        return ()
    share = float(ratio(limits.lost_s, limits.lost_s + limits.served_s))
    found = detect_all(RateLimitEvidence(limits, advice_for(run.manifest.server)))
    return findings_of(Ranking(tuple(Ranked(one, share, _NO_GAIN, 1.0) for one in found)))
