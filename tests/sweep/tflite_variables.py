"""Resource variables, which the converter keeps if some signature of the model writes them."""

import tempfile
from dataclasses import dataclass

import tensorflow as tf

from tests.sweep.case import case, real, weights
from tests.sweep.tflite_case import STORAGE, LiteCase


@dataclass(frozen=True)
class _WithVariable(LiteCase):
    """A setting whose `build` takes a variable first."""

    def _converted(self, feeds):
        module, (spec,) = tf.Module(), self.inputs
        module.kernel = tf.Variable(weights(40, 40) / 4)
        functions = {
            "serving_default": lambda x: {"y0": self.build(module.kernel, x)},
            "update": lambda x: {"y0": module.kernel.assign_add(tf.transpose(x) @ x)},
        }
        signatures = {
            name: tf.function(each, autograph=False).get_concrete_function(tf.TensorSpec(spec.declared, name="x0"))
            for name, each in functions.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder, signatures)
            converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
            vars(converter).update(STORAGE[self.storage])
            converter.target_spec.supported_types = [tf.float16] * (self.storage == "float16")
            content = converter.convert()
        assert b"Variable" in content
        return content


def _in_a_loop(kernel, x):
    return tf.while_loop(lambda turn, _: turn < 3, lambda turn, y: (turn + 1, tf.tanh(y @ kernel)), (0, x))[1]


def _in_a_branch(kernel, x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: x @ kernel, lambda: x - kernel[0])


def _written_first(kernel, x):
    return x @ kernel.assign(tf.transpose(x) @ x)


def variables():
    rows = real(-3, 40)
    for storage in ("float", "float16"):
        yield _WithVariable.of(case("variable-read", lambda kernel, x: x @ kernel + kernel[1], rows), storage)
    yield _WithVariable.of(case("variable-in-a-loop", _in_a_loop, rows))
    yield _WithVariable.of(case("variable-in-a-branch", _in_a_branch, rows))
    yield _WithVariable.of(case("variable-written-first", _written_first, rows))
