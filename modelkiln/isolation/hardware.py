"""What this machine can build engines with. No CUDA library is loaded to find out."""

import csv
import os
import subprocess

from modelkiln.contract.gpus import Gpu
from modelkiln.contract.versions import library_versions

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,name,compute_cap", "--format=csv,noheader")


def has_tensorrt() -> bool:
    return any(name.startswith("tensorrt-cu") for name in library_versions())


def has_tensorrt_rtx() -> bool:
    return any(name.startswith("tensorrt-rtx") for name in library_versions())


def usable_gpus() -> list[Gpu]:
    return find_gpus() if has_tensorrt() else []


def find_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        Gpu(uuid=uuid, name=name, compute_capability=capability)
        for index, uuid, name, capability in csv.reader(listing.splitlines(), skipinitialspace=True)
        if visible is None or not {index, uuid}.isdisjoint(entry.strip() for entry in visible.split(","))
    ]
