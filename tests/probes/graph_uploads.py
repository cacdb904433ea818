"""Save a probe's TensorFlow graph or function, and ask TensorFlow what its author's calls give."""

import functools
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tests.conversion.graphs import (
    initialise,
    new_graph,
    placeholder,
    save_checkpoint,
    save_frozen,
    v1,
)
from tests.probes.probe import Upload
from tests.support import noise

X, Z = noise(5, 4), noise(5, 4, seed=1)


@dataclass
class Usage:
    """What a graph's author feeds and fetches."""

    feeds: list[dict]
    fetch: list
    settings: dict = field(default_factory=dict)  # Also fed, but no inputs of the result.
    training: tuple = ()  # What is run before saving, and its feed.
    before_use: object = None  # Called with the session once it is saved.
    stand_in: object = None  # Makes, once the graph is saved, a tensor that computes what the first of `fetch` means.
    is_frozen: bool = False


def rows(name="x", width=4):
    return placeholder(None, width, name=name)


def squared_error(y):
    return tf.reduce_mean(tf.square(y - v1.placeholder(tf.float32, y.shape, "target")))


def graph(build=None, *, modern=False):
    """Turn a function that builds a graph and returns its `Usage` into a maker of an upload."""
    if build is None:
        return functools.partial(graph, modern=modern)

    @functools.wraps(build)
    def make(folder):
        with new_graph(modern) as session:
            usage = build()
            initialise(session)
            session.run(v1.tables_initializer())
            for _ in range(4 if usage.training else 0):
                session.run(*usage.training)
            if usage.is_frozen:
                path = save_frozen(session, folder, *usage.fetch)
            else:
                path = save_checkpoint(session, folder, v1.train.Saver(allow_empty=True))
            if usage.before_use:
                usage.before_use(session)
            fetch = {_name(tensor): tensor for tensor in usage.fetch}
            fetch |= {_name(usage.fetch[0]): usage.stand_in()} if usage.stand_in else {}
            calls = [(_by_name(feed), session.run(fetch, feed | usage.settings)) for feed in usage.feeds]
        return Upload(path, calls)

    return make


def exported(folder, function, shapes, *feeds, **tracked):
    """A SavedModel of a function. `shapes` has each argument's, and the first feed gives their types."""
    arrays = [[_single_precision(value) for value in feed] for feed in feeds]
    specs = [
        tf.TensorSpec(shape, tf.as_dtype(array.dtype), name)
        for (name, shape), array in zip(shapes.items(), arrays[0], strict=True)
    ]
    module = tf.Module()
    module.tracked = tracked
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(folder / "upload"), signatures=module.serve)
    calls = [(dict(zip(shapes, feed, strict=True)), module.serve(*feed)) for feed in arrays]
    return Upload(folder / "upload", [(feed, tf.nest.map_structure(_as_array, results)) for feed, results in calls])


def _single_precision(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _as_array(tensor):
    array = np.asarray(tensor.numpy())
    return np.vectorize(bytes.decode, [object])(array) if tensor.dtype == tf.string else array


def _name(tensor):
    return tensor.name.removesuffix(":0")


def _by_name(feed):
    return {_name(tensor): np.asarray(value, tensor.dtype.as_numpy_dtype) for tensor, value in feed.items()}
