"""A GPU for machines that have none. It shows that our own code works, not that TensorRT or a driver does.

NVML's bindings, Polygraphy's runner, TensorRT-RTX's parser and builder, CUDA's error messages and the sandbox are real.
The libraries beneath them are stand-ins: `nvml.c`, `cudart.c`, and `tensorrt.py`, which computes with ONNX Runtime.
"""

import shutil
import subprocess
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class SimulatedGpu:
    folder: Path

    @classmethod
    def install(cls, folder, compiler):
        real = next(file.locate() for file in files("nvidia-cuda-runtime") if file.name.startswith("libcudart.so"))
        building = [compiler, "-shared", "-fPIC", f'-DFOLDER="{folder}"', "-o"]
        subprocess.run([*building, folder / "libnvidia-ml.so.1", _HERE / "nvml.c"], check=True)
        beneath = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"]  # It supplies what ours leaves out.
        subprocess.run([*building, folder / "libcudart.so", _HERE / "cudart.c", *beneath], check=True)
        shutil.copy(_HERE / "tensorrt.py", folder)
        gpu = cls(folder)
        gpu.name_the_wheel("tensorrt-cu13")
        return gpu

    def name_the_wheel(self, name):
        for earlier in self.folder.glob("*.dist-info"):
            shutil.rmtree(earlier)
        (record := self.folder / f"{name.replace('-', '_')}-11.4.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 11.4.0\n")

    def set(self, **settings):
        """Make a CUDA function return a status, or change one of the settings that the stand-ins read."""
        for name, value in settings.items():
            (self.folder / name).write_text(str(value))
