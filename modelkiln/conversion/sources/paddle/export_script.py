"""A script that runs paddle2onnx, with markers in place of the adaptive pooling that it refuses or gets wrong.

A marker is an ELU whose alpha says which pooling it stands for, and then a reshape to the output size. Both come
through the export unchanged, and `adaptive_pooling.py` replaces them. Nothing of Modelkiln's is imported here.
"""

import enum
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MARKER_ALPHA = -(2**20)  # Less a `Pooling`, which float32 holds exactly.
LACKING = "paddle2onnx has no mapper for "
_STRUCTURAL = {"data", "feed", "fetch", "if", "while"}
_POOLS = {"1.pool2d", "1.pool3d", "1.max_pool2d_with_index", "1.max_pool3d_with_index"}


class Pooling(enum.IntFlag):
    """What a marker stands for. Without a flag, it is the average over two axes that follow the channels."""

    MAX = 1
    INDICES = 2
    VOLUME = 4
    CHANNELS_LAST = 8
    DOUBLE = 16


class _Marker:
    """An editor of one program in Paddle's JSON."""

    def __init__(self, program: Json) -> None:
        self._blocks = list(_blocks_in(program))
        operators = [operator for block in self._blocks for operator in block["ops"]]
        self._makers = {result["%"]: operator for operator in operators for result in _results(operator)}
        values = [*(each for op in operators for each in _results(op)), *(a for b in self._blocks for a in b["args"])]
        self._types = {value.get("%", value.get("#")): value["TT"] for value in values}
        self._used = {operand["%"] for operator in operators for operand in operator.get("I", ())}
        self._new_ids = itertools.count(max(self._makers, default=0) + 1)

    def mark(self) -> None:
        for block in self._blocks:
            block["ops"] = [new for operator in block["ops"] for new in self._marked(operator) or [operator]]

    def _marked(self, pool: Json) -> list[Json]:
        settings = _settings(pool) if pool["#"] in _POOLS else {}
        if not settings.get("adaptive") or settings.get("global_pooling"):
            return []
        (x, *given), (result, *indices) = pool["I"], pool["O"]
        kind = Pooling.MAX if indices or settings["pooling_type"] == "max" else Pooling(0)
        dtype, shape, *_ = self._types[x["%"]]["D"]
        kind |= Pooling.VOLUME * ("3d" in pool["#"]) | Pooling.DOUBLE * (dtype["#"] == "0.t_f64")
        kind |= Pooling.CHANNELS_LAST * settings.get("data_format", "").endswith("C")
        indices = [each for each in indices if each["%"] in self._used]
        maker = self._makers.get(given[0]["%"], {}) if given else {}
        sizes = settings.get("kernel_size") or (
            _settings(maker)["value"] if maker.get("#") == "1.full_int_array" else []
        )
        own = shape[2:]
        is_even = sizes and all(new == 1 or (old > 0 and old % new == 0) for old, new in zip(own, sizes, strict=True))
        if is_even and kind <= Pooling.MAX and not indices and (min(own) > 0 or max(sizes) == 1):
            return []  # paddle2onnx makes one operator of these.

        made = [] if given else [self._sizes(settings["kernel_size"])]
        target = given[0] if given else made[0]["O"][0]
        made += self._marker(kind, x, target, result)
        for each in indices:
            made += self._marker(kind | Pooling.INDICES, x, target, self._new_value(result["TT"]))
            made.append(_operator("cast", made[-1]["O"], each, dtype={"#": "1.a_dtype", "D": "int32"}))
        return made

    def _marker(self, kind: int, x: Json, sizes: Json, result: Json) -> list[Json]:
        tagged = self._new_value(self._types[x["%"]])
        alpha = {"#": "0.a_f32", "D": float(MARKER_ALPHA - kind)}
        return [_operator("elu", [x], tagged, alpha=alpha), _operator("reshape", [tagged, sizes], result)]

    def _sizes(self, sizes: list[int]) -> Json:
        return _operator(
            "full_int_array",
            [],
            self._new_value({"#": "0.t_dtensor", "D": [{"#": "0.t_i64"}, [len(sizes)], "NCHW", [], 0]}),
            value={"#": "0.a_array", "D": [{"#": "0.a_i64", "D": size} for size in sizes]},
            dtype={"#": "1.a_dtype", "D": "int64"},
            place={"#": "1.a_place", "D": [1, 0, ""]},
        )

    def _new_value(self, type_: Json) -> Json:
        return {"%": next(self._new_ids), "TT": type_}


def _blocks_in(holder: Json) -> Iterator[Json]:
    for block in (block for region in holder.get("regions", ()) for block in region["blocks"]):
        yield block
        for operator in block["ops"]:
            yield from _blocks_in(operator)


def _kinds_in(program: Json) -> set[str]:
    """The operators of Paddle's own dialect. One that works in place counts as the plain one."""
    kinds = {operator["#"] for block in _blocks_in(program) for operator in block["ops"]}
    return {kind.removeprefix("1.").removesuffix("_") for kind in kinds if kind.startswith("1.")}


def _results(operator: Json) -> list[Json]:
    results = operator.get("O", [])
    return results if isinstance(results, list) else [results]  # A weight has one, and no list.


def _settings(operator: Json) -> Json:
    values = {entry["N"]: entry["AT"].get("D") for entry in operator["A"]}
    arrays = {entry["N"] for entry in operator["A"] if entry["AT"]["#"] == "0.a_array"}
    return {key: [each["D"] for each in value] if key in arrays else value for key, value in values.items()}


def _operator(kind: str, operands: list[Json], result: Json, **settings: Json) -> Json:
    return {
        "#": f"1.{kind}",
        "A": [{"N": key, "AT": value} for key, value in settings.items()],
        "I": [{"%": operand["%"]} for operand in operands],
        "O": [result],
        "OA": [],
    }


def main(program: str, weights: str, result: str, opset: str) -> None:
    import paddle2onnx
    from paddle.base import core
    from paddle2onnx import paddle2onnx_cpp2py_export as compiled

    # paddle2onnx lists many operators under the names that they had in Paddle 2.
    listed = compiled.get_all_supported_operators_pir()
    renamed = map(core._get_phi_kernel_name, listed)  # type: ignore[attr-defined]
    known = {name.removesuffix("_") for name in (*listed, *renamed, *_STRUCTURAL)}

    def export_marked(path: str, *arguments: Any) -> Any:
        """paddle2onnx has turned a .pdmodel into JSON by now."""
        content, marked = json.loads(Path(path).read_bytes()), Path(result).with_suffix(".json")
        _Marker(content["program"]).mark()
        marked.write_text(json.dumps(content))
        for kind in sorted(_kinds_in(content["program"]) - known):
            print(f"{LACKING}{kind}", flush=True)
        return export(str(marked), *arguments)

    export, compiled.export = compiled.export, export_marked
    # The `polygraphy` optimiser would install packages, and `onnxoptimizer` does less than ours.
    paddle2onnx.export(program, weights, result, int(opset), external_file="weights", optimize_tool="None")


if __name__ == "__main__":
    main(*sys.argv[1:])
