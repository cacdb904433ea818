"""Activations, arithmetic, casts and reductions."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from tests.sweep_pytorch.case import Input, case, edgy, real, whole

X = edgy(-3, 5, 4)
MILD = real(-3, 5, 4)
POSITIVE = real(-3, 5, 4, within=(0.01, 9))
UNIT = real(-3, 5, 4, within=(-0.99, 0.99))
FLAGS = Input((-3, 5, 4), "bool")
SMALL = whole(-3, 5, 4)
GAPS = Input((-3, 5, 4), make=lambda random, shape: random.choice([np.nan, np.inf, -np.inf, 0, 1, -2.5, 3], shape))
LARGE = Input((-3, 20), "int64", make=lambda r, shape: r.integers(-(2**62), 2**62, shape) >> r.integers(0, 62, shape))
DIVISORS = Input((-3, 20), "int64", make=lambda r, shape: r.integers(1, 9, shape) * r.choice([-1, 1], shape))


def unary():
    for name in [
        "abs",
        "asinh",
        "atan",
        "ceil",
        "cos",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "floor",
        "frac",
        "neg",
        "round",
        "sigmoid",
        "sign",
        "sin",
        "sinc",
        "square",
    ]:
        yield case(name, getattr(torch, name), X)
    for name in ["tanh", "trunc", "signbit", "deg2rad"]:
        yield case(name, getattr(torch, name), X)
    for name in ["sinh", "cosh", "expm1"]:
        yield case(name, getattr(torch, name), MILD)
    for name in ["log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "sqrt"]:
        yield case(name, getattr(torch, name), POSITIVE)
    for name in ["asin", "acos", "atanh", "tan"]:
        yield case(name, getattr(torch, name), UNIT)
    for name in ["isnan", "isinf", "isfinite", "nan_to_num"]:
        yield case(name, getattr(torch, name), GAPS)
    yield case("nan_to_num-given", lambda x: torch.nan_to_num(x, -1.0, 9.0, -9.0), GAPS)
    yield case("expm1-near-zero", lambda x: torch.expm1(x * 1e-6) * 1e6, MILD)
    yield case("log1p-near-zero", lambda x: torch.log1p(x * 1e-6) * 1e6, POSITIVE)
    yield case("logit-eps", lambda x: torch.logit(x, 1e-3), X)
    yield case("round-decimals", partial(torch.round, decimals=1), MILD)
    yield case("sqrt-of-ints", lambda x: x.abs().sqrt(), SMALL)
    yield case("sign-of-large", torch.sign, LARGE)


def activations():
    plain = "relu relu6 elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh hardswish hardsigmoid"
    for name in f"{plain} tanhshrink softshrink hardshrink leaky_relu glu rrelu".split():
        yield case(name, getattr(functional, name), X)
    yield case("gelu-tanh", partial(functional.gelu, approximate="tanh"), X)
    yield case("elu-alpha", partial(functional.elu, alpha=0.3), X)
    yield case("celu-alpha", partial(functional.celu, alpha=2.0), X)
    yield case("softplus-beta", partial(functional.softplus, beta=3), X)
    yield case("softplus-threshold", partial(functional.softplus, beta=0.5, threshold=1), X)
    yield case("logsigmoid-by-hand", lambda x: torch.log(torch.sigmoid(x.clamp(min=-60))), X)
    yield case("log-of-softmax", lambda x: torch.log(torch.softmax(x * 4, -1)), MILD)
    yield case("threshold-zero", lambda x: functional.threshold(x, 0.0, 0.0), X)
    yield case("threshold-other", lambda x: functional.threshold(x, 0.5, -2.0), X)
    for name in ("softmax", "log_softmax", "softmin"):
        for dim in (1, -1):
            yield case(f"{name}-dim{dim}", partial(getattr(functional, name), dim=dim), X)
    yield case("softmax-in-double", lambda x: x.softmax(1, torch.float64), X)
    for power in (1, 2, float("inf")):
        yield case(f"normalize-{power}", lambda x, p=power: functional.normalize(x.relu(), p, -1), X)


def binary():
    for name in [
        "add",
        "sub",
        "mul",
        "div",
        "maximum",
        "minimum",
        "atan2",
        "hypot",
        "logaddexp",
        "logaddexp2",
        "copysign",
        "heaviside",
        "eq",
        "ne",
        "lt",
        "ge",
    ]:
        yield case(name, getattr(torch, name), X, X)
    for name in ["fmax", "fmin"]:
        yield case(name, getattr(torch, name), GAPS, GAPS)
    yield case("maximum-of-nan", torch.maximum, GAPS, GAPS)
    yield case("atan2-of-negated", lambda y, x: torch.atan2(-y, -x), X, X)
    yield case("atan2-of-infinite", torch.atan2, GAPS, GAPS)
    yield case("atan2-of-ints", torch.atan2, SMALL, SMALL)
    yield case("xlogy", lambda x, y: torch.xlogy(x, y.abs()), X, X)
    yield case("add-alpha", partial(torch.add, alpha=2.5), X, X)
    yield case("rsub", lambda x: 1 - x, X)
    yield case("lerp", lambda x, y: torch.lerp(x, y, 0.3), MILD, MILD)
    yield case("addcmul", lambda x, y: torch.addcmul(x, x, y, value=0.5), MILD, MILD)
    yield case("isclose", lambda x, y: torch.isclose(x, y, atol=0.6), X, X)
    for exponent in (2, 3, -1, 0.5, 0):
        yield case(f"pow-{exponent}", lambda x, n=exponent: x**n, X)
    yield case("pow-of-scalar", lambda x: 2**x, MILD)
    yield case("pow-of-ints", lambda x: x**3, whole(-3, 9, within=(-2_000_000, 2_000_000)))
    yield case("clamp", lambda x: x.clamp(-1, 2.5), X)
    yield case("clamp-by-tensors", lambda x, y: x.clamp(y, y + 1), X, X)
    yield case("clamp-of-large", lambda x: x.clamp(-3, 2**40), LARGE)
    yield case("maximum-of-large", torch.maximum, LARGE, LARGE)
    yield case("equal-of-large", lambda x: (x + 1 == x) | (x > 2**24), LARGE)
    yield case("where-scalars", lambda x: torch.where(x > 0, 1.0, -2.0), X)
    yield case("int-times-real", lambda x: x * 0.5, SMALL)
    yield case("int-compared-with-real", lambda x: x > 0.5, SMALL)
    yield case("bool-plus-bool", torch.add, FLAGS, FLAGS)
    yield case("bool-times-real", torch.mul, FLAGS, X)
    for name in ("logical_and", "logical_or", "logical_xor"):
        yield case(name, getattr(torch, name), FLAGS, X)
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        yield case(name, getattr(torch, name), LARGE, LARGE)
    yield case("shift-left", lambda x: x << 3, SMALL)
    yield case("shift-right", lambda x: x >> 3, LARGE)
    for dtype in ("int32", "int64", "bool", "float64"):
        yield case(f"cast-to-{dtype}", lambda x, to=dtype: x.to(getattr(torch, to)), X)


def division():
    kinds = {
        "floordiv": lambda x, y: x // y,
        "div-floor": partial(torch.div, rounding_mode="floor"),
        "div-trunc": partial(torch.div, rounding_mode="trunc"),
        "remainder": torch.remainder,
        "fmod": torch.fmod,
    }
    for name, divide in kinds.items():
        yield case(f"{name}-of-large", divide, LARGE, DIVISORS)
        yield case(f"{name}-of-large-by-constant", lambda x, f=divide: f(x, 50), LARGE)
        yield case(f"{name}-of-int32", lambda x, f=divide: f(x, -7), whole(-3, 9, within=(-2e9, 2e9), dtype="int32"))
        yield case(f"{name}-of-reals", lambda x, f=divide: f(x, 0.1), X)
        yield case(f"{name}-of-ints-by-real", lambda x, f=divide: f(x, 2.5), SMALL)
    yield case("true-division-of-ints", torch.div, whole(-3, 20), DIVISORS)
    yield case("floordiv-of-a-size", lambda x: x[:, : (x.shape[1] - 3) // 2], real(-3, -9))


def reductions():
    for name in [
        "sum",
        "mean",
        "prod",
        "amax",
        "amin",
        "logsumexp",
        "var",
        "std",
        "argmax",
        "argmin",
        "cumsum",
        "cumprod",
        "logcumsumexp",
    ]:
        yield case(name, lambda x, f=name: getattr(torch, f)(x, 1), X if "log" in name else MILD)
    for name in ["max", "min", "median", "cummax", "sort", "aminmax", "var_mean"]:
        yield case(name, lambda x, f=name: getattr(torch, f)(x, dim=-1)[0], MILD)
    for name in ["sum", "mean", "max", "argmax", "std", "norm"]:
        yield case(f"{name}-of-all", getattr(torch, name), real(3, 5))
    for name in ("any", "all", "sum", "cumsum", "count_nonzero"):
        yield case(f"{name}-of-flags", lambda x, f=name: getattr(torch, f)(x, 2), FLAGS)
    for name in ("sum", "amax", "cumsum"):
        yield case(f"{name}-of-large", lambda x, f=name: getattr(torch, f)(x // 32, 1), LARGE)
    for name in ("nansum", "nanmean"):
        yield case(name, lambda x, f=name: getattr(torch, f)(x, 1), GAPS)
    for order in (0, 1, 2, 3, float("inf")):
        yield case(f"vector_norm-{order}", partial(torch.linalg.vector_norm, ord=order, dim=-1), X)
    yield case("max-places-of-ties", lambda x: x.max(1)[1], MILD)
    yield case("var-biased-of-two-axes", lambda x: x.var((1, 2), unbiased=False, keepdim=True), MILD)
    yield case("logsumexp-of-masked", lambda x: x.masked_fill(x < 1, -torch.inf).logsumexp(-1), MILD)
    yield case("any-of-signed", lambda x: x.any(1), whole(-3, 2, within=(-1, 1)))
    yield case("topk", lambda x: x.topk(2, 1)[0], MILD)
    yield case("topk-smallest", lambda x: x.topk(2, -1, largest=False)[0], POSITIVE)
    yield case("argsort-descending", lambda x: x.argsort(1, descending=True), POSITIVE)
    yield case("argsort-stable", lambda x: x.argsort(dim=1, stable=True), MILD)
    yield case("diff", torch.diff, MILD)
    yield case("cosine_similarity", lambda x, y: functional.cosine_similarity(x.relu(), y * 1e-5, -1), MILD, MILD)
    yield case("pairwise_distance", functional.pairwise_distance, MILD, MILD)
    yield case("cdist", torch.cdist, MILD, MILD)
    yield case("cdist-manhattan", partial(torch.cdist, p=1), MILD, MILD)
    yield case("matmul", lambda x, y: x @ y.mT, MILD, MILD)
    yield case("baddbmm", lambda x: torch.baddbmm(x[..., :1], x, x.transpose(1, 2), beta=0.5, alpha=2), MILD)
    yield case("einsum", partial(torch.einsum, "bik,bjk->bij"), MILD, MILD)
    yield case("einsum-ellipsis", partial(torch.einsum, "...k,...k->..."), MILD, MILD)
    yield case("cross", lambda x, y: torch.linalg.cross(x[..., :3], y[..., :3]), MILD, MILD)
    for name in ("mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"):
        yield case(name, partial(getattr(functional, name), reduction="none"), X, UNIT)


CASES = [*unary(), *activations(), *binary(), *division(), *reductions()]
