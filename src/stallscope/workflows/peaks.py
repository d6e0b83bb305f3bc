"""Chooses the bandwidth and the operations a second that a floor is worked out for."""

from msgspec.structs import replace

from stallscope.analysis.devices import find_device, similar_devices
from stallscope.analysis.floors import Peaks, PeakSource
from stallscope.errors import InputError


def choose_peaks(
    device: str | None, bandwidth_gbs: float | None, tflops: float | None, compute_bits: int
) -> Peaks:
    if bandwidth_gbs is None:
        peaks = _of_device(device, compute_bits)
    elif device in ("cpu", "cuda"):
        raise InputError(f"--device {device} measures the bandwidth; leave it or the figure out")
    else:
        peaks = from_table(device, compute_bits) if device else Peaks(None, 0, "given")
        peaks = replace(peaks, bandwidth_gbs=bandwidth_gbs, bandwidth_source="given")
    return peaks if tflops is None else replace(peaks, tflops=tflops, tflops_source="given")


def _of_device(device: str | None, bits: int) -> Peaks:
    if device not in (None, "cpu", "cuda"):
        return from_table(str(device), bits)
    from stallscope.observe import bandwidth

    if device == "cuda":
        return _found(*bandwidth.measure_gpu(), "measured", bits)
    if device == "cpu" or not (gpus := bandwidth.local_gpus()):
        return _found(*bandwidth.measure_cpu(), "measured", bits)
    name = gpus.names[0]
    if len(set(gpus.names)) > 1:
        raise InputError(f"this host has GPUs of several kinds; name one, as in --device {name!r}")
    if find_device(name):
        return from_table(name, bits)
    if not gpus.bytes_per_s:
        raise InputError(f"the bandwidth of {name} is not known; give --bandwidth-gbs")
    return _found(name, gpus.bytes_per_s, "nvml", bits)


def _found(name: str, bytes_per_s: float, source: PeakSource, bits: int) -> Peaks:
    peaks = from_table(name, bits) if find_device(name) else Peaks(name, 0, source)
    return replace(peaks, bandwidth_gbs=bytes_per_s / 1e9, bandwidth_source=source)


def from_table(name: str, bits: int) -> Peaks:
    if found := find_device(name):
        tflops = found.flops_at(bits) / 1e12
        return Peaks(found.name, found.bytes_per_s / 1e9, "table", tflops, "table")
    if similar := similar_devices(name):
        raise InputError(f"--device {name!r} is not a whole name; choose from {', '.join(similar)}")
    raise InputError(
        f"--device {name!r} is not in the table, which has {', '.join(similar_devices(''))}. "
        "Give --bandwidth-gbs and --tflops instead"
    )
