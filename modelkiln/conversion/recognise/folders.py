"""Find the Hugging Face folders in an upload: a configuration or a list of modules, with weights."""

from pathlib import PurePosixPath

from modelkiln.conversion.recognise.found import File, Kind

FOLDER_KINDS = (Kind.HUB_MODULES, Kind.HUB_CONFIG)
TORCH_WEIGHTS = (Kind.SAFETENSORS, Kind.TORCH_PICKLE)


def whole_folders(files: list[File]) -> list[File]:
    """The main file of each folder that has weights. A list of modules stands for the configurations that it uses."""
    weights = [file.folder for file in files if file.kind in TORCH_WEIGHTS]
    lists = [file for file in files if file.kind is Kind.HUB_MODULES and _has_any(file.folder, weights)]
    configurations = [file for file in files if file.kind is Kind.HUB_CONFIG and file.folder in weights]
    return [*lists, *(file for file in configurations if not any(_is_a_module(file, each) for each in lists))]


def outermost(folders: list[File]) -> list[File]:
    """Those that lie in no other. A trainer keeps its checkpoints inside the folder of the finished model."""
    return [file for file in folders if not any(other.folder in file.folder.parents for other in folders)]


def _has_any(folder: PurePosixPath, places: list[PurePosixPath]) -> bool:
    return any(place.is_relative_to(folder) for place in places)


def _is_a_module(configuration: File, modules: File) -> bool:
    """A module lies beside the list, or in a numbered folder such as 0_Transformer."""
    own = configuration.folder
    return own == modules.folder or (own.parent == modules.folder and own.name.partition("_")[0].isdigit())
