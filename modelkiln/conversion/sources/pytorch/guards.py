"""Refuse the arguments that PyTorch's kernels trust, and that would make them write outside their memory."""

from collections.abc import Callable, Mapping
from typing import Any

from modelkiln.conversion.sources.pytorch.operator_mode import Answer, Arguments, call_with


def guarded(forms: Mapping[str, Answer]) -> dict[str, Answer]:
    """These answers, with a check before each operator that needs one."""

    def after(check: Callable[[Arguments], None], answer: Answer) -> Answer:
        def checked(operator: Any, arguments: Arguments) -> Any:
            check(arguments)
            return answer(operator, arguments)

        return checked

    return {**forms, **{name: after(check, forms.get(name, call_with)) for name, check in _CHECKS.items()}}


def _check_offsets(arguments: Arguments) -> None:
    offsets, count = arguments["offsets"], len(arguments["indices"])
    if offsets is None:
        return
    if not len(offsets) or offsets[0] != 0 or (offsets.diff() < 0).any() or offsets[-1] > count:
        raise ValueError("An embedding bag's offsets must start at 0, never fall, and stay within its indices.")
    if arguments["include_last_offset"] and offsets[-1] != count:
        raise ValueError("This embedding bag's last offset must be the number of its indices.")


def _check_lengths(arguments: Arguments) -> None:
    """PyTorch takes memory for the longest before it looks at the sequences."""
    if (arguments["lengths"] > arguments["input"].size(int(arguments["batch_first"]))).any():
        raise ValueError("A length to pack is beyond the end of its sequence.")


def _check_states(arguments: Arguments) -> None:
    """The layers check this in Python, which a trace leaves out. It may have fixed the states' batch too."""
    sizes, states = arguments.get("batch_sizes"), arguments["hx"]
    batch = arguments["input"].size(int(not arguments["batch_first"])) if sizes is None else int(sizes[0])
    if any(state.size(1) != batch for state in (states if isinstance(states, list) else [states])):
        raise ValueError("A recurrent layer's first state has another batch size than its input.")


def _check_regions(arguments: Arguments) -> None:
    images = arguments["rois"][:, 0]
    if not ((images >= 0) & (images < len(arguments["input"]))).all():
        raise ValueError("A region's first number must be that of an image in the batch.")
    if not (arguments["rois"].abs() * arguments["spatial_scale"] < _FARTHEST_CORNER).all():
        raise ValueError("A region lies far outside its image.")


_FARTHEST_CORNER = 2**12  # In pixels of the feature map. A region's samples may grow with its area.
_CHECKS: dict[str, Callable[[Arguments], None]] = {
    **dict.fromkeys(("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"), _check_offsets),
    "quantized::embedding_bag_byte": _check_offsets,
    "_pack_padded_sequence": _check_lengths,
    **dict.fromkeys(("gru", "lstm", "quantized_gru", "quantized_lstm", "rnn_relu", "rnn_tanh"), _check_states),
    **dict.fromkeys(("torchvision::roi_align", "torchvision::roi_pool"), _check_regions),
}
