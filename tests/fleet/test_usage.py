"""What is refused before Ray is started."""

import pytest

from stallscope.lab.servers import free_port
from support import stallscope


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("bench", "URL", "--ray", "head"), "is not an address"),
        (("bench", "URL", "--ray", "ray://head:10001"), "is not an address"),
        (("bench", "URL", "--ray", "CLOSED"), "no Ray answers"),
        (("bench", "URL", "--ray", "HTTP"), "something else listens there"),
        (("diagnose", "URL", "--ray", "local", "--pid", "1"), "leave it or --ray out"),
        (("trace", "any.json", "--workers", "2"), "--workers needs --ray"),
    ],
)
def test_bad_usage_is_one_message(mock, words, message):
    meant = {
        "URL": mock.url,
        "HTTP": f"127.0.0.1:{mock.server_port}",
        "CLOSED": f"127.0.0.1:{free_port()}",
    }
    done = stallscope(*(meant.get(word, word) for word in words))
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not mock.bodies
