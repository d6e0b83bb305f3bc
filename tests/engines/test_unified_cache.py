"""Whether llama.cpp's slots share their KV cache. b9222's log gave the expected values."""

import pytest

from stallscope.engines.knobs import UNIFIED, UNIFIED_TOKENS
from stallscope.engines.llamacpp import ENGINE
from stallscope.engines.settings import with_command_line
from stallscope.run.manifest import Server


def implied(flags, slots=4, **environment):
    stated = {"context_per_slot": "8192"}
    server = Server("http://127.0.0.1:8080", "llama.cpp", None, (), slots=slots, settings=stated)
    if flags is not None:
        server = with_command_line(server, ENGINE, ["llama-server", *flags.split()], environment)
    return server.settings | {"slots": str(slots)} | ENGINE.implied(server)


@pytest.mark.parametrize(
    ("flags", "slots", "environment", "tokens"),
    [
        ("", 4, {}, "8192"),
        ("-no-kvu -np -1", 4, {}, "8192"),
        ("-np 4", 4, {}, None),
        ("", 4, {"LLAMA_ARG_N_PARALLEL": "4"}, None),
        ("-np 2 -kvu -c 20000", 2, {}, "20000"),
        ("-np 2", 2, {"LLAMA_ARG_KV_UNIFIED": "0"}, None),
        ("-np 2", 2, {"LLAMA_ARG_KV_UNIFIED": "true"}, "8192"),
    ],
)
def test_the_command_says_whether_it_is_unified(flags, slots, environment, tokens):
    settings = implied(flags, slots, **environment)
    assert (settings.get(UNIFIED_TOKENS), UNIFIED in settings) == (tokens, bool(tokens))


def test_without_the_command_four_slots_may_share_it():
    assert implied(None)[UNIFIED_TOKENS] == "8192" and UNIFIED not in implied(None)
    assert UNIFIED_TOKENS not in implied(None, slots=3)


@pytest.mark.parametrize(
    ("flags", "advised"), [("", "--ctx-size 16384 --kv-unified"), ("-np 4", "--ctx-size 65536")]
)
def test_twice_the_slots_take_twice_the_memory(flags, advised):
    assert " ".join(ENGINE.knobs.slots(8, implied(flags)).flags) == f"--parallel 8 {advised}"
