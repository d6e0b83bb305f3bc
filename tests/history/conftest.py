import itertools

import pytest
from constructed_series import SCRAPE_S, START_S
from monitoring import prometheus, write

from stallscope import history


@pytest.fixture
def read(tmp_path):
    """Writes replicas and other series into a new Prometheus, and reads their history."""
    numbers = itertools.count()

    def written(*parts, flags=(), **options):
        series = [one for part in parts for one in getattr(part, "series", lambda p=part: [p])()]
        end_s = max(one.time_s[-1] for one in series)
        folder = tmp_path / str(next(numbers))
        with prometheus(folder, None, *flags) as url:
            write(url, series)
            span = {"start": START_S, "end": end_s + SCRAPE_S}
            return history(url, **span | {"out": folder / "run", "html": False} | options)

    return written
