"""The command that builds the same engine on a device that we cannot build on."""

import shlex
from collections.abc import Sequence

from modelkiln.contract.options import Profile, TensorRTOptions
from modelkiln.contract.steps import ENGINE

_HARDWARE = {"ampere_plus": "ampere+", "same_compute_capability": "sameComputeCapability"}


def trtexec_line(model: str, profiles: Sequence[Profile], options: TensorRTOptions) -> str:
    words = ["trtexec", f"--onnx={model}", f"--saveEngine={ENGINE}"]
    for number, profile in enumerate(profiles):
        words += [f"--profile={number}"] if len(profiles) > 1 else []
        for point in ("min", "opt", "max") if profile else ():
            # Quotes of trtexec's own let a name hold a colon.
            shapes = (f"'{name}':{'x'.join(map(str, getattr(span, point)))}" for name, span in profile.items())
            words.append(f"--{point}Shapes={','.join(shapes)}")
    words += [] if options.tf32 else ["--noTF32"]
    words += [f"--memPoolSize=workspace:{options.workspace_bytes}B"] if options.workspace_bytes else []
    words += ["--versionCompatible"] if options.version_compatible else []
    if options.hardware_compatibility:
        words.append(f"--hardwareCompatibilityLevel={_HARDWARE[options.hardware_compatibility]}")
    return shlex.join(words)
