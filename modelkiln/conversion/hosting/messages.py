"""What a job and the host of its uploaded code say to each other: JSON and arrays, and never a pickle."""

import functools
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic_core import to_jsonable_python

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import Failure
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.core.original import InputFacts, Rounding
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.size_branch import SizeBranch
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.recognise.found import FoundModel

_ARRAY = "modelkiln.array"
_with_arrays = with_config(ConfigDict(arbitrary_types_allowed=True))

_Message = TypeVar("_Message")


@dataclass(frozen=True)
class Load:
    """The first request. Each later one is a `Request`."""

    found: FoundModel
    options: dict[str, Any]
    limits: StepLimits
    samples: Sequence[Path]
    findings: Findings


@dataclass(frozen=True)
class Request:
    """A call of one of the host's methods."""

    method: Literal[
        "reset", "run", "load_untouched", "reset_untouched", "run_untouched", "choose_opset", "export", "can_expose"
    ]
    arguments: Sequence[Any]


@dataclass(frozen=True)
class Reply:
    """A method's value, or what it raised. `findings` are all that the host has recorded so far."""

    findings: Findings
    value: Any = None
    raised: Literal["ModelkilnError", "ExportError", "RunError", "RunTimeout", "RunOutOfMemory"] | None = None
    failure: Failure | None = None


@_with_arrays
@dataclass(frozen=True)
class Description:
    """All of a source that is not a method. Files go by their names in the upload."""

    signature: Signature
    rounding: Rounding
    input_facts: InputFacts
    random_operators: Sequence[str]
    why_it_cannot_run: str | None
    intermediates: Mapping[str, str]
    upstream: Mapping[str, Sequence[Intermediate]]
    optimisations: Sequence[str]
    fusions: Sequence[str]
    companions: Mapping[str, str]
    also_read: Sequence[str]


@_with_arrays
@dataclass(frozen=True)
class Results:
    """The arrays of one run."""

    tensors: Tensors


@dataclass(frozen=True)
class Exported:
    """An export, as files in the host's folder."""

    model: Path
    unoptimised: Path | None
    edits: Sequence[Edit]
    branches: Sequence[SizeBranch]


def send(connection: Connection, message: object) -> None:
    arrays: list[Array] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(value.astype(str) if value.dtype == object else value)
        return {_ARRAY: len(arrays) - 1}

    text = json.dumps(to_jsonable_python(message, fallback=set_aside))
    np.savez(stream := io.BytesIO(), *arrays)
    connection.send_bytes(text.encode())
    connection.send_bytes(stream.getbuffer())


def receive(connection: Connection, kind: type[_Message]) -> _Message:
    """Raises `EOFError` if the other side has gone, and `ValueError` or its like if it sends anything else."""
    text = connection.recv_bytes()
    with np.load(io.BytesIO(connection.recv_bytes()), allow_pickle=False) as arrays:

        def put_back(entry: dict[str, Any]) -> Any:
            if _ARRAY not in entry:
                return entry
            array = arrays[f"arr_{entry[_ARRAY]}"]
            return array.astype(object) if array.dtype.kind == "U" else array

        return parsed(json.loads(text, object_hook=put_back), kind)


def parsed(value: Any, kind: type[_Message]) -> _Message:
    return _adapter(kind).validate_python(value)  # type: ignore[no-any-return]


_adapter: Any = functools.cache(TypeAdapter)
