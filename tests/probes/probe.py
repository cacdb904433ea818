"""What a probe is, and how its conversion is judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import numpy as np
import onnxruntime

from modelkiln.contract.steps import INITIAL_STATE, MODEL
from tests.support import convert

RIGHT, WARNED, REFUSED, SILENTLY_WRONG = OUTCOMES = ("right", "warned", "refused", "silently wrong")


@dataclass(frozen=True)
class Upload:
    """A model's files, and calls that show what its author meant. Its own framework computes their results."""

    path: Path
    # Each call is inputs and outputs by name, without `:0`. Either side may be a list, in the result's order.
    calls: Sequence[tuple[dict | list, dict | list]]
    options: dict = field(default_factory=dict)
    samples: dict | None = None
    tolerance: float = 1e-4


@dataclass(frozen=True)
class Probe:
    """A maker of one upload, with the outcome that is expected of it."""

    name: str
    round: str
    make: Callable[[Path], Upload]
    expected: str
    mention: str  # The warning or the refusal has to say this. A warning about something else is no warning.


_PROBES: list[Probe] = []


def probe(make=None, *, warned=None, refused=None):
    """Register a function from a folder to an `Upload`. Its module's name begins with its round, as in `round1_`."""

    def register(make):
        module = make.__module__.rpartition(".")[2]
        expected = WARNED if warned else REFUSED if refused else RIGHT
        _PROBES.append(Probe(f"{module}.{make.__name__}", module.partition("_")[0], make, expected, warned or refused))
        return make

    return register(make) if make else register


def probes(prefix="round"):
    """The probes of the modules whose names begin so. Importing a module imports its framework."""
    for module in iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith(prefix):
            import_module(f"{__package__}.{module.name}")
    return [each for each in _PROBES if each.name.startswith(prefix)]


def outcome_of(probe, folder):
    """A probe's outcome, and what was said or what is wrong. A refusal's suggested options have to work."""
    upload = probe.make(folder)
    result = convert(upload.path, upload.samples, **upload.options)
    if error := result.error:
        for options in error.details.get("suggested_options", ()):
            again = convert(upload.path, upload.samples, **(upload.options | options))
            assert not again.error, f"The suggestion {options} fails: {again.error}"
        return REFUSED, f"{error.code}: {error.message} {error.hint}"
    assert result.report.validation.verdict == "passed"
    warnings = " ".join(result.report.warnings)
    if not (fault := _fault(result, upload)):
        return RIGHT, warnings
    is_warned = probe.expected == WARNED and probe.mention in warnings
    return (WARNED, warnings) if is_warned else (SILENTLY_WRONG, f"{fault} Warnings: {warnings or 'none'}")


def _fault(result, upload):
    """The calls are consecutive, so a result with state has it fed back."""
    session = onnxruntime.InferenceSession(result.output / MODEL)
    successors = {pair.input: pair.output for pair in result.report.state}
    state = dict(np.load(result.output / INITIAL_STATE)) if successors else {}
    inputs, outputs = (
        {each.name.removesuffix(":0"): each for each in side if each.name not in (*successors, *successors.values())}
        for side in (session.get_inputs(), session.get_outputs())
    )
    for number, (feed, expected) in enumerate(upload.calls):
        if len(feed) != len(inputs) or len(expected) > len(outputs):
            return f"It takes {list(inputs)} and gives {list(outputs)}."
        feed = feed if isinstance(feed, dict) else dict(zip(inputs, feed, strict=True))
        expected = expected if isinstance(expected, dict) else dict(zip(outputs, expected, strict=False))
        if feed.keys() != inputs.keys() or not expected.keys() <= outputs.keys():
            return f"It takes {list(inputs)} and gives {list(outputs)}."
        try:
            given = {inputs[name].name: np.asarray(array) for name, array in feed.items()}
            results = session.run([*(outputs[name].name for name in expected), *successors.values()], given | state)
        except Exception as error:
            return f"Call {number} does not run: {error}"
        state = dict(zip(successors, results[len(expected) :], strict=True))
        for (name, wanted), got in zip(expected.items(), results, strict=False):
            if not _is_close(np.asarray(got), np.asarray(wanted), outputs[name].shape, upload.tolerance):
                return f"On call {number}, {name} is {got!r:.200} and not {wanted!r:.200}."
    return None


def _is_close(got, wanted, declared, tolerance):
    as_declared = all(
        not isinstance(said, int) or said == size for said, size in zip(declared, got.shape, strict=False)
    )
    if got.shape != wanted.shape or not as_declared:
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    return np.allclose(got, wanted, rtol=10 * tolerance, atol=tolerance, equal_nan=True)
