"""Find what a script's code shows about the types of its inputs, which its file does not hold."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow, Value, values_in

_REARRANGES = {
    *("clone", "contiguous", "detach", "expand", "expand_as", "flatten", "narrow", "permute", "repeat", "reshape"),
    *("select", "slice", "squeeze", "t", "transpose", "unchecked_cast", "unsqueeze", "view"),
}
_READS_NO_ELEMENT = {"__is__", "__isnot__", "device", "dim", "len", "numel", "size"}
_LOGIC = {"__and__", "__or__", "__xor__", "bitwise_and", "bitwise_or", "bitwise_xor"}
_INDEX_ARGUMENTS = {"index", "indices", "offsets"}
_INTEGER_TYPES = (3, 4)  # TorchScript's numbers for int32 and int64.
_USUAL = ("float32", "int64", "bool")


@dataclass(frozen=True)
class TypeGuess:
    """The types to try for one input, the likeliest first."""

    dtypes: tuple[str, ...] = _USUAL
    doubt: str = ""  # Why the second may be meant, where it would give other results than the first.


def guess_types(flow: Dataflow) -> list[TypeGuess]:
    """A guess for each of the graph's inputs."""
    readers, passed_on = defaultdict(list), defaultdict(list)
    for call in flow.graph.all_calls():
        for name, argument in call.arguments.items():
            for value in values_in(argument):
                readers[value].append((call, name))
        for block in call.blocks if call.operator == "If" else ():
            for output, result in zip(block.outputs, call.results, strict=True):
                for value in values_in(output):
                    passed_on[value].append(result)

    @functools.cache
    def uses_of(value: Value) -> set[str]:
        uses = {use for result in passed_on[value] for use in uses_of(result)}
        for call, name in readers[value]:
            if call.operator == "ListConstruct" or (call.operator in _REARRANGES and name in ("self", "x", "0")):
                uses |= uses_of(call.results[0])
            elif call.operator not in _READS_NO_ELEMENT:
                uses.add(_use(call, name))
        return uses

    return [_guess(uses_of(value)) for value in flow.graph.inputs]


def _use(call: Call, argument: str) -> str:
    operator, cast = call.operator, call.arguments.get("dtype") if call.operator == "to" else None
    if operator == "is_floating_point":
        return "either type"
    if argument in ("mask", "condition") or operator == "bitwise_not":
        return "mask"
    if operator in _LOGIC and all(isinstance(each, Value) and each.is_tensor for each in call.arguments.values()):
        return "logic"
    if operator in ("index", "index_put", "index_put_") and argument == "indices":
        return "subscript"
    if argument in _INDEX_ARGUMENTS or operator in _LOGIC or (operator, argument) == ("one_hot", "self"):
        return "index"
    if cast in _INTEGER_TYPES:
        return "cast to integer"
    return "divided" if operator in ("floor_divide", "fmod", "remainder") and argument == "self" else "other"


def _guess(uses: set[str]) -> TypeGuess:
    if "index" in uses or uses == {"cast to integer"}:
        return TypeGuess(("int64", "float32", "bool"))
    if "subscript" in uses and uses.isdisjoint({"mask", "logic"}):
        return TypeGuess(("int64", "bool", "float32"), "the module may index with it as a mask")
    if uses >= {"mask", "either type"}:
        return TypeGuess(("bool", "float32", "int64"), "the module takes a mask of real numbers too")
    if uses & {"mask", "logic"}:
        doubt = "" if "mask" in uses else "the module may combine the bits of integers"
        return TypeGuess(("bool", "int64", "float32"), doubt)
    if "divided" in uses:
        return TypeGuess(doubt="the module divides it as if it held ids, and float32 rounds ids beyond 16,777,216")
    return TypeGuess()
