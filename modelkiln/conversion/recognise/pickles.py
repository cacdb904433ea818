"""Say what a file from torch.save() holds, by reading its pickle's instructions without running them."""

import contextlib
import io
import pickletools
import zipfile
from collections.abc import Iterator

from modelkiln.contract.errors import ALLOW_CODE, ModelkilnError, gist
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.recognise.unpack import DAMAGE

HOW_TO_SAVE = (
    "model.eval(); torch.export.save(torch.export.export(model, (example_input,)), 'model.pt2') "
    "or torch.jit.save(torch.jit.trace(model, example_input), 'model.pt')"
)
_MODULE_STATE = {"_parameters", "_modules"}  # Attributes that every pickled torch.nn.Module has.
_HEAD_BYTES = 2**22  # A module names its parts long before that.
_PICKLES_BEFORE_THE_CONTENT = 3  # In the old format: a magic number, a version and facts about the machine.


def refuse_torch_file(file: File) -> ModelkilnError:
    if is_a_whole_module(file):
        return ModelkilnError(
            "unsafe_model",
            f"{file.name} is a whole pickled module, from torch.save(model). Loading it would run uploaded code.",
            'If you trust it, add the file that defines its class and send {"code": "model.py"}. '
            f"{ALLOW_CODE} Or load it where its code is, and upload what this writes: {HOW_TO_SAVE}",
        )
    return ModelkilnError(
        "missing_files",
        f"{file.name} holds only a state_dict: the weights, without the code of the network.",
        'For a Hugging Face model, add its config.json. For a class of your own, add its file and send {"code": '
        f'"model.py:Net"}} with `inputs` or `samples`. {ALLOW_CODE} '
        f"Or build the model, call model.load_state_dict(…), and upload what this writes: {HOW_TO_SAVE}",
    )


def is_a_whole_module(file: File) -> bool:
    return file.kind is Kind.TORCH_PICKLE and _MODULE_STATE.issubset(_texts_in(file))


def _texts_in(file: File) -> Iterator[str]:
    head, count = _head_of(file)
    stream = io.BytesIO(head)  # A length that the pickle only claims then costs no memory.
    with contextlib.suppress(ValueError):
        for _ in range(count):
            yield from (argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str))


def _head_of(file: File) -> tuple[bytes, int]:
    """The first bytes of a file's pickles, and how many of those there are."""
    with file.path.open("rb") as stream:
        if (head := stream.read(_HEAD_BYTES))[:2] != b"PK":
            return head, _PICKLES_BEFORE_THE_CONTENT + 1
    try:
        with zipfile.ZipFile(file.path) as archive:
            name, *_ = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as member:
                return member.read(_HEAD_BYTES), 1
    except (*DAMAGE, OSError, RuntimeError) as error:
        raise file.damaged(gist(error)) from error
