"""The shape that two others broadcast to, which `tf.linspace` asks for, as in a mel filter bank."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("BroadcastArgs")
def broadcast_shape(site: Site) -> None:
    one, other = (site.cast(shape, np.int64) for shape in site.inputs)
    both = site.op("Expand", site.op("ConstantOfShape", one), other)
    site.becomes(site.cast(site.op("Shape", both), site.dtype(site.inputs[0])))
