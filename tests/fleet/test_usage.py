"""What is refused before Ray is started."""

import pytest

from stallscope.lab.servers import free_port
from support import stallscope


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("bench", "URL", "--ray", "head"), "is not an address"),
        (("bench", "URL", "--ray", "ray://head:10001"), "is not an address"),
        (("bench", "URL", "--ray", "127.0.0.1:CLOSED"), "no Ray answers"),
        (("diagnose", "URL", "--ray", "local", "--pid", "1"), "leave it or --ray out"),
        (("trace", "any.json", "--workers", "2"), "--workers needs --ray"),
    ],
)
def test_bad_usage_is_one_message(mock, words, message):
    port = str(free_port())
    done = stallscope(*(word.replace("URL", mock.url).replace("CLOSED", port) for word in words))
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not mock.bodies
