import json
import os
import subprocess
from importlib import metadata

import psutil
import pytest
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope.lab.servers import free_port
from stallscope.run.spool import LOCK_FILE
from stallscope.workflows.doctor import extras


def run(*arguments, status=0):
    done = CliRunner().invoke(app, ["doctor", *map(str, arguments)])
    assert done.exit_code == status, done.output
    return done


def checks(*arguments):
    return {
        check["name"]: check for check in json.loads(run(*arguments, "--json").stdout)["checks"]
    }


def test_a_local_server_is_found_and_gets_no_load(mock):
    mock.owner, mock.pages["/metrics"] = "vllm", b"vllm:num_requests_running 0\n"
    found = checks(mock.url)
    for name in ("client timing", "engine metrics", "server process"):
        assert found[name]["available"] is True
    assert f"pid {os.getpid()} " in found["server process"]["detail"]
    assert found["engine steps"]["available"] is False
    assert f"stallscope diagnose {mock.url} -- " in found["engine steps"]["unlock"]
    assert not mock.bodies and len(mock.paths) == len(mock.page_headers)


def test_the_probe_is_seen_and_given_no_order(tmp_path):
    with (
        (tmp_path / LOCK_FILE).open("w") as lock,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=lock) as server,
    ):
        assert checks("--pid", server.pid)["engine steps"]["available"] is True
    assert [file.name for file in tmp_path.iterdir()] == [LOCK_FILE]


def test_without_a_server_nothing_about_one_is_claimed():
    found = checks(f"127.0.0.1:{free_port()}")
    assert found["client timing"]["available"] is False
    assert "refused" in found["client timing"]["detail"]
    for name in ("engine metrics", "run-queue wait", "engine steps", "scheduler switches"):
        assert found[name]["available"] is None


def test_off_linux_the_url_still_counts_and_a_name_stays_text(mock, monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", False)
    mock.owner, mock.models = "llamacpp", ["[bold]m\x1b[2J\u202e"]
    text = run(mock.url).stdout
    assert r"lists [bold]m\x1b[2J\u202e" in text and text.isascii()
    assert "-> start llama-server with --metrics" in text
    assert text.count("-> run on the server's Linux host") == 3


def test_a_missing_or_old_extra_names_its_install_command(monkeypatch):
    def version(package):
        if package == "py-spy":
            raise metadata.PackageNotFoundError
        return "0.9.1" if package == "tokenizers" else "99.0"

    monkeypatch.setattr(metadata, "version", version)
    found = {check.name: check for check in extras.checks()}
    assert found["lab"].available and "dev" not in found
    assert "py-spy is missing" in found["deep"].detail and "py-spy" in found["deep"].unlock
    assert "0.9.1 is older" in found["tokenizer"].detail


@pytest.mark.parametrize("arguments", [["ftp://x"], ["--pid", 99999999], ["--metrics", "x"]])
def test_bad_input_is_status_2(arguments):
    assert run(*arguments, status=2).stderr.startswith("stallscope: ")
