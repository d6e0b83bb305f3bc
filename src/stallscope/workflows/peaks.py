"""Chooses the peak bandwidth, FLOP/s and memory size that a roofline is computed for."""

from msgspec.structs import replace

from stallscope.errors import InputError
from stallscope.floors.devices import DevicePeaks, find_device, similar_devices
from stallscope.floors.results import Peaks, PeakSource
from stallscope.run.model import ModelShape


def choose_peaks(
    device: str | None, bandwidth_gbs: float | None, tflops: float | None, model: ModelShape
) -> Peaks:
    if bandwidth_gbs is None:
        peaks = _of_device(device, model)
    elif device in ("cpu", "cuda"):
        raise InputError(f"--device {device} measures the bandwidth; leave it or the figure out")
    else:
        peaks = _from_table(named_device(device), model) if device else Peaks(None, 0, "given")
        peaks = replace(peaks, bandwidth_gbs=bandwidth_gbs, bandwidth_source="given")
    return peaks if tflops is None else replace(peaks, tflops=tflops, tflops_source="given")


def named_device(name: str) -> DevicePeaks:
    """A user's name without a form factor means the SXM module. A driver's does not."""
    if found := find_device(name) or find_device(f"{name} SXM"):
        return found
    if similar := similar_devices(name):
        raise InputError(f"--device {name!r} is not a whole name; choose from {', '.join(similar)}")
    raise InputError(
        f"--device {name!r} is not in the table, which has {', '.join(similar_devices(''))}. "
        "Give --bandwidth-gbs and --tflops instead"
    )


def other_forms(name: str | None) -> list[str]:
    """The devices that a name without a form factor might have meant instead."""
    if not (name and (taken := find_device(f"{name} SXM"))) or "sxm" in name.lower():
        return []
    return [other for other in similar_devices(name) if other != taken.name]


def _of_device(device: str | None, model: ModelShape) -> Peaks:
    if device not in (None, "cpu", "cuda"):
        return _from_table(named_device(str(device)), model)
    from stallscope.observe import bandwidth, capacity
    from stallscope.observe.gpus import local_gpus

    if device == "cuda":
        return _local_gpu(*bandwidth.measure_gpu(), "measured", model)
    if device == "cpu" or not (gpus := local_gpus()):
        name, bytes_per_s = bandwidth.measure_cpu()
        return Peaks(name, bytes_per_s / 1e9, "measured", memory_bytes=capacity.host_bytes())
    name = gpus.names[0]
    if len(set(gpus.names)) > 1:
        raise InputError(f"this host has GPUs of several kinds; name one, as in --device {name!r}")
    if known := find_device(name):
        return _local_gpu(name, known.bytes_per_s, "table", model)
    if not gpus.bytes_per_s:
        raise InputError(f"the bandwidth of {name} is not known; give --bandwidth-gbs")
    return _local_gpu(name, gpus.bytes_per_s, "nvml", model)


def _local_gpu(name: str, bytes_per_s: float, source: PeakSource, model: ModelShape) -> Peaks:
    from stallscope.observe import capacity

    peaks = _from_table(known, model) if (known := find_device(name)) else Peaks(name, 0, source)
    size = capacity.gpu_bytes(name) or peaks.memory_bytes
    return replace(
        peaks, bandwidth_gbs=bytes_per_s / 1e9, bandwidth_source=source, memory_bytes=size
    )


def _from_table(device: DevicePeaks, model: ModelShape) -> Peaks:
    tflops = device.flops_for(model) / 1e12
    return Peaks(
        device.name, device.bytes_per_s / 1e9, "table", tflops, "table", device.memory_bytes
    )
