"""Say what a file from torch.save() holds, by reading its pickle's instructions without running them."""

import contextlib
import pickletools
import zipfile
from collections.abc import Iterator
from typing import IO

from modelkiln.contract.errors import ALLOW_CODE, ModelkilnError
from modelkiln.conversion.recognise.found import File, Kind

HOW_TO_SAVE = (
    "model.eval(); torch.export.save(torch.export.export(model, (example_input,)), 'model.pt2') "
    "or torch.jit.save(torch.jit.trace(model, example_input), 'model.pt')"
)
_MODULE_STATE = {"_parameters", "_modules"}  # Attributes that every pickled torch.nn.Module has.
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
    with contextlib.ExitStack() as stack, contextlib.suppress(ValueError, zipfile.BadZipFile):
        stream: IO[bytes] = stack.enter_context(file.path.open("rb"))
        count = _PICKLES_BEFORE_THE_CONTENT + 1
        if stream.read(2) == b"PK":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            stream, count = archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))), 1
        stream.seek(0)
        for _ in range(count):
            yield from (argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str))
