"""The rules on skips, in a pytest of their own on a machine without programs."""

import os
import subprocess
import sys
from pathlib import Path

DECLARED = """
from needs import require

@pytest.mark.needs("fish")
def test_marked(): assert False

@pytest.fixture(scope="module")
def program(): require("fio")

@pytest.mark.parametrize("case", [1, 2])
def test_by_its_fixture(program, case): assert False
"""
LISTED = """\
Not run: 2 test(s) that need fio on the PATH
    test_it.py (2)
Not run: 1 test(s) that need fish on the PATH
    test_it.py (1)
"""


def run(source, *options):
    Path("test_it.py").write_text(f"import pytest\n{source}")
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "needs", *options],
        env=os.environ | plugins | {"PATH": "", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )


def test_declared_skips_pass_and_are_listed():
    done = run(DECLARED)
    assert done.returncode == 0 and LISTED in done.stdout


def test_the_list_is_added_to_a_file():
    Path("list").write_text("earlier\n")
    assert run(DECLARED, "--not-run=list").returncode == 0
    assert Path("list").read_text() == f"earlier\n{LISTED}"


def test_a_need_that_may_not_be_lacking_fails():
    done = run(DECLARED, "--may-lack=gpu,fio")
    assert done.returncode == 1 and "2 skipped" in done.stdout
    assert "needs fish on the PATH (--may-lack does not allow it)" in done.stdout


def test_every_other_way_out_of_a_test_fails():
    Path("test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    source = """
def test_call(): pytest.skip("why not")

def test_xfail_call(): pytest.xfail()
"""
    for number, (mark, holds) in enumerate(
        [
            ("skip", True),
            ("skipif(True, reason='')", True),
            ("xfail", True),
            ("xfail", False),
            ("parametrize('case', [])", True),
            ("needs('misspelt')", True),
        ]
    ):
        source += f"\n@pytest.mark.{mark}\ndef test_{number}(case=None): assert {holds}\n"
    done = run(source.replace("4(case=None)", "4(case)"), "--continue-on-collection-errors")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("4 failed, 5 errors"), done.stdout
