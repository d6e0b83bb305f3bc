"""The versions of what a server's processes have loaded, from the names of their files."""

import re
from collections.abc import Iterable
from pathlib import Path

from stallscope.observe import files

_PACKAGES = {
    **{name: name for name in ("torch", "triton", "transformers", "xgrammar")},
    "flashinfer_python": "flashinfer",
    **dict.fromkeys(("nvidia_cuda_runtime", "nvidia_cuda_runtime_cu12"), "cuda"),
}
_SITE = re.compile(r" (/.*?/(?:site|dist)-packages)/")
_INSTALLED = re.compile(r"(\w+)-(\d[\w.+]{0,40})\.dist-info")
_DRIVER = re.compile(r"/libcuda\.so\.(\d{3,4}(\.\d{1,4}){1,2})$", re.MULTILINE)


def loaded_versions(pids: Iterable[int]) -> dict[str, str]:
    versions = {}
    for pid in pids:
        mapped = files.read_all(f"/proc/{pid}/maps")
        for site in dict.fromkeys(_SITE.findall(mapped)):
            for folder in files.as_seen_by(pid, Path(site)).glob("*.dist-info"):
                if (found := _INSTALLED.fullmatch(folder.name)) and found[1] in _PACKAGES:
                    versions[_PACKAGES[found[1]]] = found[2]
        if driver := _DRIVER.search(mapped):
            versions["driver"] = driver[1]
    return dict(sorted(versions.items()))
