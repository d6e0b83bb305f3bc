import socket
import time
from contextlib import closing

import pytest

from stallscope.observe.exchanges import Exchanges
from stallscope.run.clock import now_ns

TICK_NS = 10_000_000


@pytest.mark.parametrize("listens", ["127.0.0.1", "0.0.0.0"])
def test_requests_on_one_connection_are_told_apart(listens):
    rows, moments = [], []
    with socket.create_server((listens, 0)) as listener:
        port = listener.getsockname()[1]
        poller, elsewhere = Exchanges(listens, port), Exchanges("127.0.0.2", port)
        assert poller.open() and elsewhere.open()
        client = socket.create_connection(("127.0.0.1", port))
        with closing(client), closing(listener.accept()[0]) as served:

            def send(side, size):
                time.sleep(0.03)
                before_ns = now_ns()
                side.sendall(b"x" * size)
                (served if side is client else client).recv(size)
                moments.append((before_ns - TICK_NS, now_ns() + TICK_NS))
                looked_ns = now_ns()
                poller.poll(rows.append)
                moments[-1] = moments[-1][0], moments[-1][1] + now_ns() - looked_ns

            for side, size in (client, 300), (client, 200), (served, 9), (client, 700), (served, 9):
                send(side, size)
            elsewhere.close(rows.append)
        poller.close(rows.append)

    first, second = (row for row in rows if row.ended)
    assert (first.asked_bytes, second.asked_bytes) == (500, 700)
    assert len({row.exchange for row in rows}) == 2 and not poller.missing
    seen = first.asked_ns, first.answered_ns, second.asked_ns, second.answered_ns
    assert all(low <= ns <= high for ns, (low, high) in zip(seen, moments[1:], strict=True))
