"""What holds for every source: an original that the exporter's faults do not reach, edits, and declared options."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf
import torch

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Report
from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.passes.fixed_inputs import FixInputsPass
from modelkiln.conversion.recognise.found import File, FoundModel
from modelkiln.conversion.sources import COMMON_OPTIONS, FORMATS, load_source
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.onnx import source
from modelkiln.conversion.sources.pytorch.torchscript import TorchScript
from modelkiln.conversion.sources.tensorflow import graph_loader
from modelkiln.conversion.sources.tensorflow.graph import plan
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from tests.conversion.graphs import (
    batch_norm,
    frozen,
    initialise,
    new_graph,
    placeholder,
    save_checkpoint,
    save_frozen,
    v1,
)
from tests.onnx_models import saved
from tests.support import convert, noise


def test_a_constant_that_the_onnx_exporter_fixes_wrongly_is_caught(tmp_path, monkeypatch):
    path = saved(tmp_path, "g (float[N, 3] x, float gain) => (float[N, 3] y) { y = Mul(x, gain) }")
    convert(path, constants={"gain": 2}).passed()
    wrong = FixInputsPass({"gain": ir.tensor(np.array(3, np.float32), name="gain")})
    monkeypatch.setattr(source, "FixInputsPass", lambda _contents: wrong)
    convert(path, constants={"gain": 2}).failed("validation_failed")


def test_a_scale_that_is_not_dropouts_own_does_not_vanish_with_it_unnoticed(tmp_path):
    def dropped(scale):
        return lambda x: x * scale * tf.cast(tf.random.uniform(tf.shape(x)) >= 0.2, tf.float32)

    convert(frozen(tmp_path, dropped(1.25), None, 4)).passed()
    assert convert(frozen(tmp_path, dropped(3.0), None, 4)).report.validation.verdict != "passed"


def test_moving_statistics_that_the_exporter_mixes_up_are_caught(tmp_path, monkeypatch):
    with new_graph() as session:
        tf.identity(batch_norm(x := placeholder(None, 4), training=True)[0], "y")
        initialise(session)
        session.run(v1.get_collection("update_ops"), {x: np.abs(noise(9, 4)) + 1})
        upload = save_checkpoint(session, tmp_path)
    convert(upload, outputs="y").passed()
    use = plan.use_moving_statistics

    def swapped(graph, statistics, values):
        mean, variance = statistics
        use(graph, [replace(mean, variables=variance.variables), replace(variance, variables=mean.variables)], values)

    monkeypatch.setattr(plan, "use_moving_statistics", swapped)
    convert(upload, outputs="y").failed("validation_failed")


def test_a_table_that_the_exporter_reads_wrongly_is_caught(tmp_path, monkeypatch):
    with new_graph() as session:
        entries = tf.lookup.KeyValueTensorInitializer(np.int64([3, 5, 8]), np.int64([10, 20, 30]))
        y = tf.identity(v1.lookup.StaticHashTable(entries, -1).lookup(placeholder(None, dtype=tf.int64)), "y")
        v1.tables_initializer()
        (path := tmp_path / "model.pb").write_bytes(session.graph.as_graph_def().SerializeToString())
    convert(path, outputs=y.name).passed()
    read = graph_loader.read_tables

    def reversed_values(*arguments):
        return {name: replace(table, values=table.values[::-1]) for name, table in read(*arguments).items()}

    monkeypatch.setattr(graph_loader, "read_tables", reversed_values)
    convert(path, outputs=y.name).failed("validation_failed")


def test_a_tflite_file_that_our_reader_gets_wrong_is_caught(tmp_path, monkeypatch):
    function = tf.function(lambda x: x @ noise(3, 40), input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], tf.Module())
    (path := tmp_path / "model.tflite").write_bytes(converter.convert())
    convert(path).passed()
    read = flatbuffer.read

    def misread(file):
        model = read(file)
        weights = max(model.buffers, key=lambda buffer: 0 if buffer.data is None else len(buffer.data))
        weights.data = np.roll(weights.data, 4)
        return model

    monkeypatch.setattr(flatbuffer, "read", misread)
    convert(path).failed("validation_failed")


def test_what_pytorchs_exporter_does_to_its_module_does_not_reach_the_original(tmp_path, monkeypatch):
    torch.jit.trace(torch.nn.Linear(3, 2), torch.zeros(1, 3)).save(path := tmp_path / "model.pt")
    convert(path).passed()
    export = TorchScript.export

    def export_after_a_change(self, *arguments):
        self._module.bias.data += 1
        return export(self, *arguments)

    monkeypatch.setattr(TorchScript, "export", export_after_a_change)
    convert(path).failed("validation_failed")


def test_decisions_warnings_and_reference_changes_are_written_from_the_edits(tmp_path):
    with new_graph() as session:
        x = tf.nn.dropout(placeholder(None, 4, name="x") * placeholder(name="gain"), 0.5)
        y = tf.cond(placeholder(dtype=tf.bool, name="is_training"), lambda: x + 1, lambda: x + 2)
        path = save_frozen(session, tmp_path, tf.identity(y, "y"))

    report = convert(path, constants={"gain": 3}, rename_outputs=["z"]).passed().report

    edits = {edit.kind: edit for edit in report.edits}
    assert {kind: edit.status for kind, edit in edits.items()} == {
        "constant": "asked",
        "renamed": "asked",
        "output_choice": "inferred",
        "dropout": "assumed",  # It ignores the graph's own switch.
        "training_switch": "assumed",
    }
    assert all(edit.evidence and edit.places for edit in report.edits)
    assert report.warnings == [edit.summary for edit in report.edits if edit.status == "assumed"]
    assert report.decisions == [edit.summary for edit in report.edits if edit.status != "assumed"]
    assert report.validation.reference_changes == [edits["dropout"].summary]


def test_each_option_is_honoured_somewhere():
    assert COMMON_OPTIONS.union(*(entry.options for entry in FORMATS)) == Options.model_fields.keys()


@pytest.mark.parametrize("entry", FORMATS, ids=lambda entry: entry.module)
def test_an_option_that_a_source_does_not_declare_is_refused(tmp_path, entry):
    class WithANewKey(Options):
        brand_new: bool = False

    found = FoundModel("onnx", File("model", tmp_path / "model", entry.kinds[0]))
    with pytest.raises(ModelkilnError, match="`brand_new` does not apply"):
        load_source(found, Context(WithANewKey(brand_new=True), StepLimits(), tmp_path, Report()))


def test_inputs_with_like_names_do_not_share_their_free_axes(tmp_path):
    with new_graph() as session:
        one, other = (placeholder(None, None, name=name) for name in ("a/b", "a_b"))
        path = save_frozen(session, tmp_path, tf.concat([one, other], 1, "y"))
    first, second = (spec.shape for spec in convert(path).passed().report.inputs)
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)
