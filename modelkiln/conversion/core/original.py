"""The uploaded model, as the reference that every result is checked against."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelkiln.conversion.core.runner import Intermediate, Runner
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors

EIGHT_BIT_RESOLUTION = 2**-9  # Half a step of the range.


@dataclass(frozen=True)
class Rounding:
    """How coarsely an original computes. The default is float32 or better."""

    resolution: float = 0  # Its relative rounding step.
    output_steps: Mapping[str, float] = field(default_factory=dict)  # The quantisation step of each such output.
    # Set if it computes in eight bits: its integer inputs that count quantisation steps.
    quantised_inputs: frozenset[str] | None = None


@dataclass(frozen=True)
class Lengths:
    """What an input of sequence lengths measures."""

    of: str  # The input with the sequences.
    axis: int  # Its time axis.
    are_sorted: bool = False  # The longest must come first.


@dataclass(frozen=True)
class Upsampling:
    """How a transposed convolution's output shape follows from its input's, for each axis."""

    factors: Sequence[int]
    additions: Sequence[int]


@dataclass(frozen=True)
class Lookups:
    """The keys that an input is looked up among, and the boundaries of the buckets that it is sorted into."""

    keys: tuple[int | str, ...] = ()
    boundaries: tuple[float, ...] = ()


@dataclass(frozen=True)
class PreparedFeed:
    """Inputs that the upload's own tokenizer or processor has made, or that follow from its configuration."""

    description: str
    feed: Tensors


@dataclass(frozen=True)
class InputFacts:
    """What the upload itself shows about its inputs. An export that is wrong may have lost it."""

    compared: Sequence[float] = ()  # The constants that it compares tensors with, or clamps them to. NaN for isnan.
    offsets: Mapping[str, str] = field(default_factory=dict)  # Inputs with the starts of segments of another input.
    example: Tensors | None = None  # The inputs that its author exported it with.
    checks_ids: bool = True  # If not, an id outside its table reads whatever is in memory.
    lengths: Mapping[str, Lengths] = field(default_factory=dict)  # By the input that holds them.
    output_shapes: Mapping[str, Upsampling] = field(default_factory=dict)  # Likewise.
    lookups: Mapping[str, Lookups] = field(default_factory=dict)  # Likewise.
    prepared: Sequence[PreparedFeed] = ()  # They take the place of generated values. Edge trials vary the second.
    own_names: Mapping[str, str] = field(default_factory=dict)  # What the upload calls the inputs that were renamed.


@dataclass(frozen=True)
class Untouched:
    """The upload as its framework loads it, where the original runs from files or graphs that we have prepared."""

    runner: Runner
    # Set if it differs from the original by design: the cause, as in "TFLite rounds activations to eight bits".
    differs_because: str | None = None


class Original(ABC):
    """A runner for the upload in its own framework. It never runs anything that an exporter has changed.

    It may be fed constants, cut at named tensors and put in inference mode. Any other change has to be recorded as
    an edit with `changes_reference`.
    """

    signature: Signature
    rounding = Rounding()
    input_facts = InputFacts()
    random_operators: Sequence[str] = ()
    may_run_during_export = False  # Whether `run` may be called in one thread while the exporter works in another.
    why_it_cannot_run: str | None = None

    @abstractmethod
    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        """Make one call. `names` and `feed` may also hold the tensors of `intermediates`. Raises `RunError`.

        An original with state advances all of it once, whichever tensors are asked for.
        """

    def reset(self) -> None:  # noqa: B027  Most models have no state.
        """Go back to the state that the model was saved with."""

    def untouched(self) -> Untouched | None:
        """Load the upload afresh, to prove this runner by. None if this is that already. Raises `RunError`."""
        return None

    def intermediates(self) -> Mapping[str, str]:
        """Every inner tensor that it can fetch, in the order computed, with the operator that makes it."""
        return {}

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        """The tensors before an output's last rankings, thresholds and activations, in the order computed."""
        return ()
