"""Break each step between a TensorFlow graph's files and its export, and see the check fail."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow import graph_loader, source
from modelkiln.conversion.sources.tensorflow.graph import plan
from modelkiln.conversion.sources.tensorflow.graph.analysis import dropout, inputs, wired_in
from modelkiln.conversion.sources.tensorflow.graph.edits import branches, freezing, trimming
from modelkiln.conversion.sources.tensorflow.graph.reading import inlining, variables
from modelkiln.conversion.sources.tensorflow.graph.running import session as running
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import edited, make_constant
from tests.conversion.graphs import (
    batch_norm,
    constant,
    frozen,
    initialise,
    new_graph,
    placeholder,
    save_checkpoint,
    save_frozen,
    v1,
    variable,
)
from tests.support import convert, noise

ROWS = tf.TensorSpec([None, 4], name="rows")


@pytest.fixture
def assert_caught(monkeypatch):
    """Converts an upload as it is, and again with `fault` in place of a function, which it gets first."""

    def check(upload, owner, name, fault, **options):
        convert(upload, **options).passed()
        sound = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: fault(sound, *arguments))
        assert convert(upload, **options).failed("validation_failed").report.validation.verdict == "failed"

    return check


def swap_operands(graph, operator):
    for node in graph:
        if node.op == operator:
            graph.put(edited(node, [node.input[1], node.input[0], *node.input[2:]]))


def saved_model(folder, function, *specs, **held):
    module = tf.Module()
    for name, value in held.items():
        setattr(module, name, value)
    traced = tf.function(function, input_signature=specs, autograph=False).get_concrete_function()
    tf.saved_model.save(module, str(folder / "saved"), signatures=traced)
    return folder / "saved"


@pytest.fixture(params=["checkpoint", "saved-model"])
def two_weights(request, tmp_path):
    if request.param == "saved-model":
        first, second = tf.Variable(noise(4, 4)), tf.Variable(noise(4, 4, seed=1))
        return saved_model(tmp_path, lambda x: tf.tanh(x @ first) @ second, ROWS, first=first, second=second)
    with new_graph() as session:
        tf.matmul(tf.tanh(placeholder(None, 4) @ variable("first", 4, 4)), variable("second", 4, 4))
        return save_checkpoint(session, tmp_path)


def test_reading_a_variable(two_weights, assert_caught):
    assert_caught(two_weights, variables.Weights, "_read", lambda read, *arguments: read(*arguments).T)


def test_finding_a_variables_key(two_weights, assert_caught):
    def swapped(locate, *arguments):
        (first, one), (second, other) = locate(*arguments).items()
        return {first: replace(one, key=other.key), second: replace(other, key=one.key)}

    assert_caught(two_weights, variables, "saver_locations", swapped)


def test_freezing(two_weights, assert_caught):
    def swapped(freeze, graph, values):
        freeze(graph, dict(zip(values, reversed(values.values()), strict=True)))

    assert_caught(two_weights, graph_loader, "freeze", swapped)


def test_freezing_a_lookup_in_a_variable(tmp_path, assert_caught):
    table = tf.Variable(noise(4, 4))
    upload = saved_model(tmp_path, lambda x: x @ tf.gather(table, [3, 0, 1, 2]), ROWS, table=table)

    def along_the_other_axis(gather, scope, node, dtype):
        replacement = gather(scope, node, dtype)
        scope.nodes[replacement.input[2]] = make_constant(replacement.input[2], np.array(1, np.int32))
        return replacement

    assert_caught(upload, freezing, "_gather", along_the_other_axis)


def test_handing_a_table_to_the_exporter(tmp_path, assert_caught):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], [1, 2, 3]), -1)
    upload = saved_model(tmp_path, lambda words: table[words], tf.TensorSpec([None], tf.string), table=table)

    def shifted(read, *arguments):
        content = read(*arguments)
        return replace(content, values=np.roll(content.values, 1))

    assert_caught(upload, running.Session, "table", shifted)


def test_inlining_a_call(tmp_path, assert_caught):
    difference = tf.function(lambda one, other: one - other, autograph=False)
    upload = saved_model(tmp_path, lambda x: difference(x, tf.tanh(x)), ROWS)

    def with_swapped_operands(inline, graph, *arguments):
        results = inline(graph, *arguments)
        if "Sub" in {node.op for node in graph} and any(name.endswith("PartitionedCall") for name, _ in results):
            swap_operands(graph, "Sub")
        return results

    assert_caught(upload, inlining, "_inline", with_swapped_operands)


def test_cutting_off_an_input_pipeline(tmp_path, assert_caught):
    with new_graph() as session:
        first, second = tf.queue.FIFOQueue(9, [tf.float32] * 2, [[4], [4]]).dequeue_up_to(8)
        tf.tanh(first @ variable("first", 4, 2) + second @ variable("second", 4, 2))
        upload = save_checkpoint(session, tmp_path)

    def crossed(cut, *arguments):
        stands_for = cut(*arguments)
        return dict(zip(stands_for, reversed(stands_for.values()), strict=True))

    assert_caught(upload, inputs, "cut", crossed)


@pytest.mark.parametrize("modern", [False, True], ids=["switch", "if"])
def test_folding_a_branch(tmp_path, assert_caught, modern):
    with new_graph(modern) as session:
        x = placeholder(None, 4)
        y = tf.cond(placeholder(dtype=tf.bool, name="wide"), lambda: x * 2, lambda: x * 3)
        path = save_frozen(session, tmp_path, tf.identity(y, "y"))

    def negated(evaluate, *arguments):
        value = evaluate(*arguments)
        return None if value is None else ~value

    assert_caught(path, branches, "evaluate", negated, constants={"wide": True})


def test_fixing_a_switch_in_the_export(tmp_path, assert_caught):
    with new_graph() as session:
        x = placeholder(None, 4)
        y = tf.cond(placeholder(dtype=tf.bool), lambda: tf.nn.dropout(x * 2, 0.5), lambda: tf.tanh(x))
        path = save_frozen(session, tmp_path, tf.identity(y, "y"))

    assert_caught(path, plan, "with_values", lambda fix, graph, values: fix(graph, {n: ~v for n, v in values.items()}))


def test_taking_a_default(tmp_path, assert_caught):
    def another_default(use, graph, *arguments):
        graph.put(make_constant("gain/input", np.array(3, np.float32)))
        return use(graph, *arguments)

    path = frozen(tmp_path, lambda x: x * v1.placeholder_with_default(2.0, [], "gain"), None, 4)
    assert_caught(path, plan, "_use_defaults", another_default)


@pytest.mark.parametrize("rate", [lambda: 0.5, placeholder], ids=["wired-in", "fed"])
def test_bypassing_dropout(tmp_path, assert_caught, rate):
    def with_the_scale_before_it(bypass, graph, dropouts):
        bypass(graph, [replace(each, source="x:0") for each in dropouts])

    path = frozen(tmp_path, lambda x: tf.nn.dropout(x / 255, rate()), None, 4)
    assert_caught(path, plan, "bypass_dropouts", with_the_scale_before_it)


@pytest.mark.parametrize(("owner", "name"), [(dropout, "_makes_up_for"), (wired_in, "is_off")])
def test_taking_a_mask_for_harmless(tmp_path, monkeypatch, owner, name):
    path = frozen(tmp_path, lambda x: x * 3 * tf.cast(tf.random.uniform(tf.shape(x)) >= 0.2, tf.float32), None, 4)
    monkeypatch.setattr(owner, name, lambda *_: True)
    assert convert(path).report.validation.verdict != "passed"


def test_giving_a_fused_batch_norm_its_moving_statistics(tmp_path, assert_caught):
    with new_graph() as session:
        tf.identity(batch_norm(x := placeholder(None, 2, 2, 4), True, fused=True)[0], "y")
        initialise(session)
        session.run(v1.get_collection("update_ops"), {x: np.abs(noise(9, 2, 2, 4)) + 1})
        upload = save_checkpoint(session, tmp_path)

    def swapped(use, graph, statistics, values):
        use(graph, [replace(each, variables=each.variables[::-1]) for each in statistics], values)

    assert_caught(upload, plan, "use_moving_statistics", swapped)


def test_taking_the_averages_from_a_fused_batch_norm(tmp_path, assert_caught):
    def build(x):
        weights = [constant(4), constant(4), constant(4), tf.ones(4)]
        return v1.nn.fused_batch_norm(x, *weights, is_training=True, exponential_avg_factor=0.1)[0]

    def leaving_training_mode(drop, graph):
        drop(graph)
        for node in graph:
            if node.op == "FusedBatchNormV3":
                graph.put(node := edited(node, [*node.input[:3], "Const_2", "ones"]))
                node.attr["is_training"].b = False
        graph.put(make_constant("Const_2", np.zeros(4, np.float32)))
        graph.put(make_constant("ones", np.ones(4, np.float32)))

    assert_caught(frozen(tmp_path, build, None, 2, 2, 4), source, "drop_averaging", leaving_training_mode)


def test_dropping_assertions(tmp_path, assert_caught):
    def build(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 1e30)]):
            return x - tf.tanh(x)

    def careless(drop, graph):
        drop(graph)
        swap_operands(graph, "Sub")

    assert_caught(frozen(tmp_path, build, None, 4), freezing, "drop_side_effects", careless)


def test_trimming_a_branchs_results(tmp_path, assert_caught):
    def call(x):
        first, _, third = tf.cond(x[0, 0] > 0, lambda: (x * 2, x * 3, x * 4), lambda: (x + 2, x + 3, x + 4))
        return first - third

    assert_caught(
        saved_model(tmp_path, call, ROWS), trimming, "_trim_branches", lambda trim, *given: trim(*given)[::-1]
    )


def test_turning_the_original_to_channels_last(tmp_path, assert_caught):
    def with_another_pool(turn, graph):
        turn(graph)
        for node in graph:
            if node.op == "MaxPool":
                graph.put(edited(node, operator="AvgPool"))
                del graph.nodes[node.name].attr["explicit_paddings"]

    path = frozen(tmp_path, lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID", "NCHW"), None, 2, 4, 4)
    assert_caught(path, running, "to_channels_last", with_another_pool)


def test_the_constants_that_a_graph_compares_with_reach_the_trials(tmp_path, monkeypatch):
    def call(x):
        marked = tf.where(tf.equal(x, -999.0) | tf.math.is_nan(x), 0.0, x)
        return tf.cond(x[0, 0] > 0.25, lambda: tf.minimum(marked, 7.0), lambda: marked * 31)

    sources, make = [], graph_loader.make_source
    monkeypatch.setattr(graph_loader, "make_source", lambda *a, **k: sources.append(make(*a, **k)) or sources[0])

    convert(saved_model(tmp_path, call, ROWS)).passed()

    np.testing.assert_array_equal(np.sort(sources[0].original.input_facts.compared), [-999, 0.25, 7, np.nan])
