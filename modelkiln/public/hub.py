"""Fetch a model from the Hugging Face Hub, on the caller's machine. The service fetches nothing."""

import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path, PurePosixPath

from modelkiln.contract.errors import ModelkilnError, gist

PREFIX = "hf:"
_BESIDE_THE_WEIGHTS = re.compile(r".*(?<!\.index)\.(json|txt|model|codes|jinja|py)")
_WEIGHTS = (r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?")
_MODULE_FOLDER = re.compile(r"\.|\d+_[^/]+")  # The top, or one of sentence-transformers' such as 1_Pooling.


def is_on_the_hub(path: Path) -> bool:
    return str(path).startswith(PREFIX) and not path.exists()


def fetch(name: str) -> dict[str, Path]:
    """The files of `hf:OWNER/NAME[@REVISION]`, in the Hub's cache, by the names to upload them under."""
    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    try:
        hub = import_module("huggingface_hub")
    except ImportError as error:
        hint = "Install huggingface_hub, or modelkiln[huggingface]."
        raise ModelkilnError("invalid_request", f"{name} cannot be fetched without huggingface_hub.", hint) from error
    try:
        model = hub.model_info(repository, revision=revision or None)
        names = _needed([file.rfilename for file in model.siblings])
        paths = {own: Path(hub.hf_hub_download(repository, own, revision=model.sha)) for own in names}
    except Exception as error:  # Its own errors and those of its HTTP library share no base class.
        hint = "Check the name, and the network. A private or gated model needs `hf auth login` or HF_TOKEN."
        raise ModelkilnError("missing_files", f"{name} cannot be fetched: {gist(error)}", hint) from error
    return {f"{repository.rpartition('/')[2]}/{own}": path for own, path in paths.items()}


def _needed(names: list[str]) -> list[str]:
    """Settings, vocabularies and one set of weights. A repository often holds the model in several other formats."""
    folders = defaultdict(list)
    for path in map(PurePosixPath, names):
        if _MODULE_FOLDER.fullmatch(str(path.parent)):
            folders[path.parent].append(path)
    needed = []
    for paths in folders.values():
        sets = ([path for path in paths if re.fullmatch(pattern, path.name)] for pattern in _WEIGHTS)
        needed += [*next(filter(None, sets), []), *(path for path in paths if _BESIDE_THE_WEIGHTS.fullmatch(path.name))]
    return list(map(str, needed))
