"""Read plain arithmetic out of a `Lambda` layer's bytecode, without running or even unmarshalling it.

`marshal` understands only this Python's code, and is not safe on bytes from outside. So this reads the little
that it needs: the instructions and the constants.
"""

import base64
import binascii
import contextlib
import io
import operator
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# "x", a number, or an operator's symbol followed by its operands.
Expression = Any
Instructions = list[tuple[str, int]]

OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "negate": operator.neg,
}
_MAX_INSTRUCTIONS = 64
_MAX_SPELLED_LENGTH = 2000
_REFERABLE = 0x80  # A flag on marshal's type byte.
_TAKES_ARGUMENT = 90

_COMMON = {100: "constant", 124: "load", 125: "store", 83: "return", 11: "negate", 9: "nothing"}
_UNTIL_3_10 = _COMMON | {19: "**", 20: "*", 23: "+", 24: "-", 27: "/", 67: "**", 57: "*", 55: "+", 56: "-", 29: "/"}
_SINCE_3_11 = _COMMON | {0: "nothing", 151: "nothing", 122: "binary"}
_SINCE_3_13 = {0: "nothing", 30: "nothing", 149: "nothing", 83: "constant", 85: "load", 110: "store", 36: "return"}
_SINCE_3_13 |= {42: "negate", 45: "binary", 88: "load twice", 111: "store and load"}
_BINARY = {0: "+", 5: "*", 8: "**", 10: "-", 11: "/", 13: "+", 18: "*", 21: "**", 23: "-", 24: "/"}


@dataclass(frozen=True)
class _Dialect:
    header_fields: int
    is_wordcode: bool
    instructions: dict[int, str]


# A file does not say which Python wrote it. Code from one is nonsense to the others.
_DIALECTS = (
    _Dialect(4, False, _UNTIL_3_10 | {21: "/", 58: "/"}),  # 2.7
    _Dialect(5, False, _UNTIL_3_10),  # 3.0 to 3.5
    _Dialect(5, True, _UNTIL_3_10),  # 3.6 and 3.7
    _Dialect(6, True, _UNTIL_3_10),  # 3.8 to 3.10
    _Dialect(5, True, _SINCE_3_11),
    _Dialect(5, True, _SINCE_3_13),
)


def code_of(config: dict[str, Any]) -> str:
    """The encoded function of a `Lambda` layer. It is empty if the layer has arguments or a mask besides."""
    function: Any = config.get("function")
    if isinstance(function, dict):  # In a .keras file, or a tuple that Keras wrapped.
        inner = function.get("config", function.get("items"))
        function = inner.get("code", inner.get("value")) if isinstance(inner, dict) else inner
    code = function[0] if isinstance(function, list) and function else function
    return code if isinstance(code, str) and not config.get("arguments") and not config.get("mask") else ""


def read_arithmetic(encoded: str) -> Expression | None:
    """The expression that a function of one argument returns, or None if it does anything else."""
    for instructions, constants in readings_of(encoded):
        with contextlib.suppress(ValueError, LookupError):
            return _interpret(instructions, constants)
    return None


def readings_of(encoded: str) -> Iterator[tuple[Instructions, list[float | None]]]:
    """A function's instructions and constants, for each Python in which they make sense."""
    try:
        code = base64.b64decode(encoded.replace("\n", ""), validate=True)
    except (binascii.Error, ValueError):
        code = encoded.encode("raw_unicode_escape")  # Before Keras 2.1.
    for dialect in _DIALECTS:
        with contextlib.suppress(ValueError, LookupError, struct.error):
            yield _read_function(io.BytesIO(code), dialect)


def _read_function(stream: io.BytesIO, dialect: _Dialect) -> tuple[Instructions, list[float | None]]:
    if _type(stream) != "c" or _unpack(stream, f"<{dialect.header_fields}i") != 1 or _type(stream) != "s":
        raise ValueError("not the code of a function of one argument")
    instructions = stream.read(_unpack(stream, "<I"))
    count = _unpack(stream, {"(": "<I", ")": "<B"}[_type(stream)])
    constants = [_constant(stream) for _ in range(count)]
    return list(_decode(instructions, dialect)), constants


def _type(stream: io.BytesIO) -> str:
    return chr(_unpack(stream, "<B") & ~_REFERABLE)


def _unpack(stream: io.BytesIO, layout: str) -> Any:
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))[0]


def _constant(stream: io.BytesIO) -> float | None:
    """None stands for what is not a number: `None` itself, or a docstring."""
    kind = _type(stream)
    if kind in "ig":
        number: float = _unpack(stream, "<i" if kind == "i" else "<d")
        return number
    if kind != "N":
        stream.read(_unpack(stream, {**dict.fromkeys("stuaA", "<I"), **dict.fromkeys("zZ", "<B")}[kind]))
    return None


def _decode(code: bytes, dialect: _Dialect) -> Iterator[tuple[str, int]]:
    stream = io.BytesIO(code)
    while stream.tell() < len(code):
        opcode = _unpack(stream, "<B")
        has_argument = dialect.is_wordcode or opcode >= _TAKES_ARGUMENT
        argument = _unpack(stream, "<B" if dialect.is_wordcode else "<H") if has_argument else 0
        match dialect.instructions[opcode]:
            case "binary":
                yield _BINARY[argument], 0
            case "load twice" | "store and load" as pair:
                yield pair.split()[0], argument >> 4
                yield "load", argument & 15
            case "nothing":
                pass
            case action:
                yield action, argument


def _interpret(instructions: Instructions, constants: list[float | None]) -> Expression:
    if len(instructions) > _MAX_INSTRUCTIONS or instructions[-1][0] != "return":
        raise ValueError("not one short expression")
    stack: list[Expression] = []
    variables: dict[int, Expression] = {0: "x"}
    for action, argument in instructions[:-1]:
        if action == "constant" and constants[argument] is not None:
            stack.append(constants[argument])
        elif action == "load":
            stack.append(variables[argument])
        elif action == "store":
            variables[argument] = stack.pop()
        elif action in OPERATORS:
            operands = [stack.pop() for _ in range(1 if action == "negate" else 2)][::-1]
            # Python 2 divides whole numbers in another way, and reusing a variable doubles the expression.
            if (action == "/" and all(isinstance(term, int) for term in operands)) or len(
                str(operands)
            ) > _MAX_SPELLED_LENGTH:
                raise ValueError("not plain arithmetic")
            stack.append([action, *operands])
        else:
            raise ValueError("not plain arithmetic")
    (result,) = stack
    if "x" not in spelled(result):
        raise ValueError("does not depend on its argument")
    return result


def evaluate(expression: Expression, x: Any) -> Any:
    if isinstance(expression, str):
        return x
    if isinstance(expression, int | float):
        return expression
    return OPERATORS[expression[0]](*(evaluate(operand, x) for operand in expression[1:]))


def spelled(expression: Expression) -> str:
    if not isinstance(expression, list):
        return str(expression)
    operands = [f"({spelled(term)})" if isinstance(term, list) else spelled(term) for term in expression[1:]]
    return f"-{operands[0]}" if expression[0] == "negate" else f" {expression[0]} ".join(operands)
