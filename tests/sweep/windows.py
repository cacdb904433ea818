"""Convolutions, pooling, padding and resizing."""

from functools import partial
from itertools import product

import tensorflow as tf

from tests.sweep.case import case, real, weights, whole

v1 = tf.compat.v1
IMAGES = {"fixed": real(-2, 9, 8, 4), "free": real(-2, -11, -10, 4)}
PADDINGS = ("SAME", "VALID")


def convolutions():
    for (size, image), padding, (kernel, stride, dilation) in product(
        IMAGES.items(),
        PADDINGS,
        [(3, 1, 1), (3, 2, 1), (2, 1, 1), (4, 3, 1), (1, 2, 1), (2, 3, 1), (3, 1, 2), (2, 1, 3)],
    ):
        label = f"{size}-{padding}-k{kernel}-s{stride}-d{dilation}"
        settings = {"strides": [1, stride, stride, 1], "padding": padding, "dilations": [dilation, dilation]}
        yield case(f"conv2d-{label}", partial(tf.nn.conv2d, filters=weights(kernel, kernel, 4, 3), **settings), image)
        if kernel > 1 and stride < 3:
            depthwise = partial(tf.nn.depthwise_conv2d, filter=weights(kernel, kernel, 4, 2), **settings)
            yield case(f"depthwise-{label}", depthwise, image)
    for (size, image), padding in product(IMAGES.items(), PADDINGS):
        atrous = partial(tf.nn.atrous_conv2d, filters=weights(3, 3, 4, 2), rate=2, padding=padding)
        yield case(f"atrous-{size}-{padding}", atrous, image)
    image, kernel = IMAGES["free"], weights(3, 3, 4, 3)
    explicit = [[0, 0], [1, 2], [0, 3], [0, 0]]
    yield case("conv2d-explicit", lambda x: tf.nn.conv2d(x, kernel, 2, explicit), image)
    yield case("depthwise-explicit", lambda x: tf.nn.depthwise_conv2d(x, kernel, [1] * 4, explicit), image)
    yield case("conv2d-grouped", lambda x: tf.nn.conv2d(x, weights(3, 3, 2, 6), 1, "SAME"), image)
    yield case("conv2d-after-pad", lambda x: tf.nn.conv2d(tf.pad(x, explicit), kernel, 2, "VALID"), image)
    yield case(
        "conv2d-after-pad-of-ones",
        lambda x: tf.nn.conv2d(tf.pad(x, explicit, constant_values=1), kernel, 1, "VALID"),
        image,
    )
    yield case(
        "conv2d-after-channel-pad",
        # The identity keeps oneDNN from fusing the two, after which TensorFlow cannot run them.
        lambda x: tf.nn.conv2d(
            tf.identity(tf.pad(x, [[0, 0], *[[1, 1]] * 2, [1, 0]])), weights(3, 3, 5, 2), 1, "VALID"
        ),
        image,
    )
    yield case("conv2d-plus-scalar", lambda x: tf.nn.conv2d(x, kernel, 1, "SAME") + 3.0, image)
    yield case("conv2d-plus-one-number", lambda x: tf.nn.conv2d(x, kernel, 1, "SAME") + weights(1), image)
    yield case(
        "conv2d-plus-bias-by-row", lambda x: tf.nn.conv2d(x, kernel, 1, "SAME") + weights(3, 1, 1), real(-2, 3, 3, 4)
    )
    yield case("conv2d-plus-wide-bias", lambda x: tf.nn.conv2d(x, kernel, 1, "SAME") + weights(8, 3), IMAGES["fixed"])
    yield case(
        "conv2d-two-biases",
        lambda x: tf.nn.bias_add(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), weights(3)), weights(3) + 1),
        image,
    )
    yield case(
        "conv2d-used-before-bias",
        lambda x: [y := tf.nn.conv2d(x, kernel, 1, "SAME"), tf.nn.bias_add(y, weights(3))],
        image,
    )
    yield case(
        "conv2d-scaled", lambda x: tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), weights(3)) * weights(3), image
    )
    for padding in PADDINGS:
        yield case(
            f"conv1d-{padding}",
            partial(tf.nn.conv1d, filters=weights(4, 3, 2), stride=2, padding=padding),
            real(-2, -13, 3),
        )
        conv3d = partial(tf.nn.conv3d, filters=weights(2, 3, 3, 2, 3), strides=[1, 1, 2, 2, 1], padding=padding)
        yield case(f"conv3d-{padding}", conv3d, real(-2, 4, 7, 6, 2))


def wide_strides():
    """With "same" padding and a stride above the kernel, some lengths need none and leave pixels over."""
    wide = partial(case, growths=tuple(range(8)))
    image, volume = IMAGES["free"], real(-2, -5, -7, -6, 2)
    for kernel, stride in ((1, 3), (1, 4), (2, 4), (2, 5), (3, 5), (4, 7)):
        label, strides = f"k{kernel}-s{stride}", [1, stride, stride, 1]
        same = {"padding": "SAME", "strides": strides}
        yield wide(f"wide-conv2d-{label}", partial(tf.nn.conv2d, filters=weights(kernel, kernel, 4, 3), **same), image)
    same = {"padding": "SAME", "strides": [1, 5, 5, 1]}
    yield wide("wide-depthwise", partial(tf.nn.depthwise_conv2d, filter=weights(2, 3, 4, 2), **same), image)
    yield wide("wide-grouped", partial(tf.nn.conv2d, filters=weights(2, 1, 2, 6), **same), image)
    yield wide("wide-one-axis", lambda x: tf.nn.conv2d(x, weights(3, 2, 4, 3), [1, 5], "SAME") + weights(3), image)
    yield wide("wide-one-free-axis", partial(tf.nn.conv2d, filters=weights(2, 3, 4, 3), **same), real(-2, 11, -9, 4))
    yield wide("wide-dilated", lambda x: tf.nn.conv2d(x, weights(2, 2, 4, 3), [5, 2], "SAME", dilations=2), image)
    yield wide("wide-conv1d", lambda x: tf.nn.conv1d(x, weights(2, 3, 2), 6, "SAME"), real(-2, -13, 3))
    yield wide("wide-conv3d", lambda x: tf.nn.conv3d(x, weights(1, 2, 3, 2, 3), [1, 4, 5, 2, 1], "SAME"), volume)
    yield wide("wide-patches", lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], rates=[1] * 4, **same), image)
    for kind, pool in {"max": tf.nn.max_pool, "avg": tf.nn.avg_pool}.items():
        yield wide(f"wide-{kind}pool2d", partial(pool, ksize=[1, 2, 3, 1], **same), image)
        yield wide(f"wide-{kind}pool3d", partial(pool, ksize=2, strides=5, padding="SAME"), volume)
    yield wide("wide-maxpool-v2", lambda x: tf.raw_ops.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], **same), image)
    yield wide(
        "wide-maxpool-with-argmax",
        partial(tf.nn.max_pool_with_argmax, ksize=2, **same),
        real(-2, -9, -8, 4, within=(-1, 1)),
    )
    with_positions = partial(tf.nn.max_pool_with_argmax, ksize=3, **same)
    yield wide("wide-maxpool-k3-with-argmax", with_positions, image, refused="MaxPoolWithArgmax")


def transposed_convolutions():
    def upsample(x, kernel, stride, padding, short):
        batch, height, width = (x.shape[axis] or tf.shape(x)[axis] for axis in range(3))
        extra = (max(kernel - stride, 0) if padding == "VALID" else 0) - short
        sizes = [batch, height * stride + extra, width * stride + extra, 3]
        return tf.nn.bias_add(
            tf.nn.conv2d_transpose(x, weights(kernel, kernel, 3, 4), sizes, stride, padding), weights(3)
        )

    settings = [(3, 1, 0), (3, 2, 0), (3, 2, 1), (4, 2, 0), (2, 2, 0), (1, 2, 0), (2, 3, 0), (2, 4, 1), (5, 3, 0)]
    for (size, image), padding, (kernel, stride, short) in product(IMAGES.items(), PADDINGS, settings):
        if not (short and padding == "VALID"):
            build = partial(upsample, kernel=kernel, stride=stride, padding=padding, short=short)
            yield case(f"deconv-{size}-{padding}-k{kernel}-s{stride}-less{short}", build, image)
    yield case(
        "deconv-valid-with-remainder", partial(upsample, kernel=3, stride=2, padding="VALID", short=-1), IMAGES["free"]
    )
    yield case(
        "deconv-dilated",
        lambda x: tf.nn.atrous_conv2d_transpose(x, weights(3, 3, 2, 4), [2, 9, 8, 2], 2, "SAME"),
        real(2, 9, 8, 4),
    )
    yield case("deconv-fixed-batch", partial(upsample, kernel=3, stride=2, padding="SAME", short=0), real(2, 5, 5, 4))


def pooling():
    pools = {"max": tf.nn.max_pool2d, "avg": tf.nn.avg_pool2d}
    for (kind, pool), (size, image), padding, (window, stride) in product(
        pools.items(), IMAGES.items(), PADDINGS, [(2, 2), (3, 2), (3, 1), (2, 3), (1, 2)]
    ):
        build = partial(pool, ksize=window, strides=stride, padding=padding)
        yield case(f"{kind}pool-{size}-{padding}-k{window}-s{stride}", build, image)
    image = IMAGES["free"]
    yield case("maxpool-explicit", lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 1], [0, 2], [0, 0]]), image)
    yield case(
        "maxpool-over-channels", lambda x: tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"), IMAGES["fixed"]
    )
    yield case("maxpool-dilated", lambda x: tf.nn.pool(x, [2, 2], "MAX", padding="VALID", dilations=[2, 2]), image)
    yield case(
        "maxpool-with-argmax", lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"), real(-2, 9, 8, 4, within=(-1, 1))
    )
    yield case(
        "maxpool-after-pad",
        lambda x: tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID"),
        image,
    )
    yield case("maxpool3d", lambda x: tf.nn.max_pool3d(x, 2, 2, "SAME"), real(-2, 5, 4, 7, 2))
    yield case("avgpool3d", lambda x: tf.nn.avg_pool3d(x, 3, 2, "SAME"), real(-2, 5, 4, 7, 2))
    yield case("avgpool1d", lambda x: tf.nn.avg_pool1d(x, 3, 2, "SAME"), real(-2, -10, 3))


def padding():
    amounts = [[0, 0], [1, 3], [2, 0], [0, 1]]
    for mode in ("CONSTANT", "REFLECT", "SYMMETRIC"):
        yield case(f"pad-{mode}", partial(tf.pad, paddings=amounts, mode=mode), IMAGES["free"])
    yield case("pad-with-value", lambda x: tf.pad(x, amounts, constant_values=-2.5), IMAGES["free"])
    yield case(
        "pad-to-multiple", lambda x: tf.pad(x, [[0, 0], [0, -tf.shape(x)[1] % 8], [0, 0], [0, 0]]), IMAGES["free"]
    )
    yield case("crop-or-pad", lambda x: tf.image.resize_with_crop_or_pad(x, 12, 6), IMAGES["free"])
    yield case("depth-to-space", lambda x: tf.nn.depth_to_space(x, 2), IMAGES["free"])
    yield case("space-to-depth", lambda x: tf.nn.space_to_depth(x, 2), real(-2, 6, 4, 3))
    yield case("space-to-batch", lambda x: tf.space_to_batch(x, [2, 2], [[1, 0], [0, 0]]), IMAGES["fixed"])
    yield case(
        "extract-patches",
        lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 2, 1], [1] * 4, "SAME"),
        IMAGES["fixed"],
    )


def resizing():
    modes = {
        "nearest": v1.image.resize_nearest_neighbor,
        "bilinear": v1.image.resize_bilinear,
        "bicubic": v1.image.resize_bicubic,
    }
    grids = {"old": {}, "corners": {"align_corners": True}, "centres": {"half_pixel_centers": True}}
    targets = {"up": [18, 16], "odd": [13, 21], "down": [4, 5], "one": [1, 1]}
    for (mode, resize), (grid, settings), (target, size) in product(modes.items(), grids.items(), targets.items()):
        image = IMAGES["free" if target == "odd" else "fixed"]
        yield case(f"resize-{mode}-{grid}-{target}", partial(resize, size=size, **settings), image)
    for mode, resize in modes.items():
        yield case(f"resize-{mode}-by-factor", lambda x, resize=resize: resize(x, tf.shape(x)[1:3] * 3), IMAGES["free"])
        yield case(f"resize-{mode}-opset11", partial(resize, size=[7, 19]), IMAGES["free"], options={"opset": 11})
    yield from _nearest_resizing(grids)
    yield case("resize-bilinear-to-one-pixel-more", partial(tf.image.resize, size=[23, 25]), real(-2, 11, 30, 1))
    pixels = whole(-2, 5, 4, 3, dtype="uint8", within=(0, 255))
    yield case("resize-bilinear-of-integers", partial(modes["bilinear"], size=[7, 9]), pixels)
    yield case("resize-area", lambda x: tf.image.resize(x, [4, 3], "area"), IMAGES["fixed"])
    yield case(
        "resize-antialias",
        lambda x: tf.image.resize(x, [4, 3], antialias=True),
        IMAGES["fixed"],
        refused="ScaleAndTranslate",
    )
    yield case(
        "resize-lanczos",
        lambda x: tf.image.resize(x, [12, 12], "lanczos3"),
        IMAGES["fixed"],
        refused="ScaleAndTranslate",
    )
    boxes = [[0.1, 0.2, 0.9, 0.7], [-0.2, 0.3, 0.6, 1.2], [0.8, 0.8, 0.1, 0.1]]
    for method in ("bilinear", "nearest"):
        crop = partial(tf.image.crop_and_resize, boxes=boxes, box_indices=[0, 1, 1], crop_size=[4, 5], method=method)
        yield case(f"crop-and-resize-{method}", crop, real(2, 9, 8, 4))


def _nearest_resizing(grids):
    """At some sizes a sampling point falls exactly between two pixels, and float32 rounding picks the pixel."""
    nearest, at_many_sizes = v1.image.resize_nearest_neighbor, partial(case, growths=tuple(range(64)))
    for grid, settings in grids.items():
        resize, image = partial(nearest, **settings), real(-1, -1, -20, 1)
        targets = {
            "to-fixed": partial(resize, size=[46, 82]),
            "by-ratio": lambda x, resize=resize: resize(x, tf.shape(x)[1:3] * 7 // 5),
            "doubled": lambda x, resize=resize: resize(x, tf.shape(x)[1:3] * 2),
            "by-41": lambda x, resize=resize: resize(x, tf.shape(x)[1:3] * [1, 41]),
        }
        for target, build in targets.items():
            yield at_many_sizes(f"nearest-{grid}-{target}", build, image)
        for old, new in (((14, 26), (46, 22)), ((2, 30), (82, 25)), ((11, 6), (23, 74)), ((13, 7), (25, 4))):
            yield case(f"nearest-{grid}-from-{old[0]}-to-{new[0]}", partial(resize, size=new), real(-2, *old, 2))
    yield case(
        "nearest-of-integers", partial(nearest, size=[7, 19]), whole(-2, -5, -4, 3, dtype="uint8", within=(0, 255))
    )


CASES = [*convolutions(), *wide_strides(), *transposed_convolutions(), *pooling(), *padding(), *resizing()]
