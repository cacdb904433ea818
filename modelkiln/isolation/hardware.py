"""Find this machine's GPUs and TensorRT. It asks NVML, so CUDA is never started in this process."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.contract.gpus import Gpu
from modelkiln.contract.versions import library_versions

_OLDEST_CAPABILITY = (7, 5)  # Turing.
_FIRST_DRIVER = {12: 525, 13: 580}  # For each major version of CUDA.


@dataclass(frozen=True)
class GpuInventory:
    """The GPUs that TensorRT can use, and a sentence on each one that it cannot."""

    gpus: list[Gpu] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Device:
    """A card or a MIG instance, as CUDA_VISIBLE_DEVICES can name it."""

    index: int
    identifiers: tuple[str, ...]
    gpu: Gpu | None
    fault: str | None = None


def has_tensorrt() -> bool:
    """Whether TensorRT is installed. The wheel in NVIDIA's tar file has no CUDA version in its name."""
    return not {"tensorrt", "tensorrt-cu12", "tensorrt-cu13"}.isdisjoint(library_versions())


def has_tensorrt_rtx() -> bool:
    return any(name.startswith("tensorrt-rtx") for name in library_versions())


def usable_gpus() -> list[Gpu]:
    return gpu_inventory().gpus if has_tensorrt() else []


def gpu_inventory() -> GpuInventory:
    """List the GPUs that CUDA_VISIBLE_DEVICES selects. A machine with no driver has neither GPUs nor faults."""
    try:
        import pynvml
    except ImportError:  # The API's image has no use for it.
        return GpuInventory()
    try:
        pynvml.nvmlInit()
        try:
            devices = _visible(
                [each for index in range(pynvml.nvmlDeviceGetCount()) for each in _devices_at(pynvml, index)]
            )
            if devices and (fault := _driver_fault(pynvml)):
                return GpuInventory(faults=[fault])
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return GpuInventory()
    except pynvml.NVMLError as error:
        return GpuInventory(faults=[f"NVIDIA's driver does not answer: {error}."])
    return GpuInventory([each.gpu for each in devices if each.gpu], [each.fault for each in devices if each.fault])


def create_device_files() -> None:
    """Make /dev/nvidia-uvm, as the first CUDA program after a boot does. A confined one may not run the helper."""
    if Path("/dev/nvidiactl").exists() and not Path("/dev/nvidia-uvm").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # CUDA then says what it lacks.
            subprocess.run(["nvidia-modprobe", "--unified-memory", "--create-nvidia-device-file=0"], timeout=30)


def _driver_fault(nvml: Any) -> str | None:
    needed = 13 if "tensorrt-cu13" in library_versions() else 12
    offered = nvml.nvmlSystemGetCudaDriverVersion_v2()  # It counts a forward-compatibility package too.
    if offered // 1000 >= needed:
        return None
    return (
        f"Driver {nvml.nvmlSystemGetDriverVersion()} offers CUDA {offered // 1000}.{offered % 1000 // 10}, and this "
        f"TensorRT needs CUDA {needed}, which comes with driver {_FIRST_DRIVER[needed]}."
    )


def _devices_at(nvml: Any, index: int) -> list[_Device]:
    """The card at an index, or its MIG instances. A card that fails does not hide the others."""
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = nvml.nvmlDeviceGetUUID(card), nvml.nvmlDeviceGetName(card)
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
        capability = f"{major}.{minor}"
        if (major, minor) < _OLDEST_CAPABILITY:
            fault = f"{name} has compute capability {capability}, and TensorRT needs 7.5 (Turing) or later."
            return [_Device(index, (uuid,), None, fault)]
        if not _is_in_mig_mode(nvml, card):
            return [_Device(index, (uuid,), Gpu(uuid=uuid, name=name, compute_capability=capability))]
        devices = []
        for instance in _mig_instances(nvml, card):
            own = nvml.nvmlDeviceGetUUID(instance)
            place = f"{nvml.nvmlDeviceGetGpuInstanceId(instance)}/{nvml.nvmlDeviceGetComputeInstanceId(instance)}"
            gpu = Gpu(uuid=own, name=nvml.nvmlDeviceGetName(instance), compute_capability=capability)
            devices.append(_Device(index, (uuid, own, f"MIG-{uuid}/{place}"), gpu))
        return devices or [_Device(index, (uuid,), None, f"{name} is in MIG mode, and has no instance.")]
    except nvml.NVMLError as error:
        return [_Device(index, (), None, f"GPU {index} does not answer: {error}.")]


def _is_in_mig_mode(nvml: Any, card: Any) -> bool:
    try:
        current, _pending = nvml.nvmlDeviceGetMigMode(card)
    except nvml.NVMLError_NotSupported:
        return False
    return bool(current)


def _mig_instances(nvml: Any, card: Any) -> Iterator[Any]:
    for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(nvml.NVMLError_NotFound):  # The places need not be filled in order.
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)


def _visible(devices: list[_Device]) -> list[_Device]:
    """The devices that CUDA_VISIBLE_DEVICES selects.

    As for CUDA, a UUID may be cut short, and the list ends at an entry that names nothing.
    """
    listing = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listing is None:
        return devices
    chosen: list[_Device] = []
    for entry in map(str.strip, listing.split(",")):
        known = {name for device in devices for name in device.identifiers if entry and name.startswith(entry)}
        meant = {entry} if len(known) != 1 else known
        named = [each for each in devices if str(each.index) == entry or not meant.isdisjoint(each.identifiers)]
        if not named:
            break
        chosen += [each for each in named if each not in chosen]
    return chosen
