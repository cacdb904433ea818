"""Say what an upload holds instead of a model, and what to upload."""

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.recognise.checkpoints import find_checkpoints
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.recognise.other_frameworks import of_another_framework
from modelkiln.conversion.recognise.pickles import refuse_torch_file

_FORMATS = (
    "Upload a TensorFlow checkpoint (.meta, .index and .data), a frozen .pb, a SavedModel, a Keras .h5 or .keras, "
    "a Hugging Face folder, or a TFLite, TensorFlow.js, ONNX, TorchScript, torch.export or Paddle inference model: "
    "loose, compressed as .gz or .xz, or in a .zip, .tar or .tar.gz."
)
_HINTS = {
    Kind.LFS_POINTER: "Run `git lfs pull` in the repository, and upload the file that replaces it.",
    Kind.WEB_PAGE: "You downloaded the page about the file. Use the file's raw or direct link (curl needs -L).",
    Kind.UTF16_TEXT: "If it is a graph or a Keras architecture, save it as UTF-8 and upload it again.",
    Kind.TFJS_MANIFEST: (
        "It lists weights and holds no network. Add the tensorflowjs_model.pb if there is one. Where the network is "
        "JavaScript code, as in face-api.js, upload the model that the weights were taken from."
    ),
    **dict.fromkeys((Kind.SEVEN_ZIP, Kind.RAR), "Unpack it, and upload the files loose, or as a .zip or .tar.gz."),
    Kind.PICKLE: "Pickles are never opened, since that runs code. Save the model with its framework's own function.",
}


def no_model(files: list[File]) -> ModelkilnError:
    by_kind = {file.kind: file for file in reversed(files)}
    if damaged := by_kind.get(Kind.DAMAGED):
        return damaged.damaged()
    if pointer := by_kind.get(Kind.LFS_POINTER):
        return _not_a_model(pointer)
    if adapter := next((file for file in files if file.name.endswith("adapter_config.json")), None):
        return ModelkilnError(
            "missing_files",
            f"{adapter.name} describes a PEFT adapter, which holds only changes to another model's weights.",
            "Load it with peft, and upload the folder that model.merge_and_unload().save_pretrained(folder) writes.",
        )
    if (folder := by_kind.get(Kind.HUB_CONFIG)) and Kind.PADDLE_WEIGHTS not in by_kind:
        return ModelkilnError(
            "missing_files",
            f"{folder.name} is {folder.kind.value}, and there are no PyTorch weights beside it.",
            "Add model.safetensors or pytorch_model.bin; of a sharded model, every shard and their index. Weights for "
            "TensorFlow or Flax (tf_model.h5, flax_model.msgpack) have to be saved again for PyTorch.",
        )
    if weights := by_kind.get(Kind.KERAS_WEIGHTS):
        return ModelkilnError(
            "missing_files",
            f"{weights.name} holds only weights, as save_weights() writes them; the architecture is missing.",
            "Add the JSON from model.to_json(), or load the weights and upload what model.save() writes.",
        )
    if checkpoints := find_checkpoints(files):
        return ModelkilnError(
            "missing_files",
            f"The checkpoint {checkpoints[-1].prefix} holds only weights; its graph (.meta) is missing.",
            "Add the .meta file or the graph's .pb. TensorFlow 2 checkpoints have neither: restore the model in "
            "Python and upload what tf.saved_model.save(model, 'saved') writes.",
        )
    if pickled := by_kind.get(Kind.TORCH_PICKLE) or by_kind.get(Kind.SAFETENSORS):
        return refuse_torch_file(pickled)
    if weights := by_kind.get(Kind.PADDLE_WEIGHTS) or next((f for f in files if f.name.endswith(".pdparams")), None):
        return ModelkilnError(
            "missing_files",
            f"{weights.name} holds only a Paddle model's weights; its program (.json or .pdmodel) is missing.",
            "Upload both files that paddle.jit.save(model, 'inference', input_spec=[…]) writes.",
        )
    if error := of_another_framework(files):
        return error
    if known := next((by_kind[kind] for kind in _HINTS if kind in by_kind), None):
        return _not_a_model(known)
    contents = listed(f"{file.name} ({file.kind.value})" for file in files) or "nothing"
    return ModelkilnError("unrecognized_model", f"No model was found. The upload holds {contents}.", _FORMATS)


def refuse_pointers(files: list[File]) -> None:
    for file in files:
        if file.kind is Kind.LFS_POINTER:
            raise _not_a_model(file)


def _not_a_model(file: File) -> ModelkilnError:
    return ModelkilnError("unrecognized_model", f"{file.name} is {file.kind.value}.", _HINTS[file.kind])


def no_checkpoint(graph: File) -> ModelkilnError:
    return ModelkilnError(
        "missing_files",
        f"{graph.name} is a graph whose weights are in a checkpoint, and the upload has none.",
        "Add the checkpoint's .index and .data-* files, or upload a frozen graph.",
    )
