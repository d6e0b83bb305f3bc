"""What the wheel holds, and how a missing extra is named."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from stallscope import InputError, Load, bench, roofline
from stallscope.extras import install_command
from stallscope.lab import downloads

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_the_wheel_holds_every_file_of_the_package():
    files = (path for path in (ROOT / "src/stallscope").rglob("*") if path.is_file())
    ours = {str(path.relative_to(ROOT / "src")) for path in files if path.suffix != ".pyc"}
    assert any(name.endswith(".html") for name in ours)
    packed = WheelBuilder(str(ROOT)).recurse_included_files()
    assert {file.distribution_path for file in packed} == ours


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_the_command_installs_the_extras_own_packages_into_this_python(extra):
    words = shlex.split(install_command(extra))
    assert sys.executable in words
    assert words[-len(EXTRAS[extra]) :] == sorted(EXTRAS[extra])


def use_tokenizer(mock):
    Path("tokenizer.json").write_text("{}")
    bench(mock.url, Load(tokenizer="tokenizer.json"))


@pytest.mark.parametrize(
    ("extra", "module", "use"),
    [
        ("tokenizer", "tokenizers", use_tokenizer),
        ("hub", "huggingface_hub", lambda mock: roofline("some/model")),
        ("lab", "rattler", lambda mock: downloads._require("rattler")),
    ],
)
def test_a_missing_extra_names_its_command(extra, module, use, mock, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError) as caught:
        use(mock)
    assert install_command(extra) in str(caught.value)
