"""Read a model's source, for the lines that cannot change its results and those whose errors it catches."""

import ast
import functools
import linecache
from collections.abc import Iterable

_MESSAGES = {"_assert", "debug", "info", "print", "warn", "warning", "warning_once"}


@functools.cache
def lines_that_only_check(file: str) -> set[int]:
    """The lines of assertions and messages, and of conditions whose other branch only raises or prints."""
    statements = _statements(file)
    checks = [_head(each) for each in statements if _only_checks(each)]
    others = [_head(each) for each in statements if not _only_checks(each)]
    return _lines(checks) - _lines(each for each in others if not hasattr(each, "body"))


@functools.cache
def lines_whose_errors_are_caught(file: str) -> set[int]:
    """The lines under a `try` that has a handler which goes on."""
    attempts = [each for each in _statements(file) if isinstance(each, ast.Try)]
    caught = [each for each in attempts if not all(_always_raises(handler.body) for handler in each.handlers)]
    return _lines(statement for each in caught for statement in each.body)


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.stmt)]
    except SyntaxError:
        return []


def _head(statement: ast.stmt) -> ast.stmt | ast.expr:
    return statement.test if isinstance(statement, ast.If | ast.While) else statement


def _lines(nodes: Iterable[ast.stmt | ast.expr]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, (node.end_lineno or 0) + 1)}


def _only_checks(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return not node.orelse and (_always_raises(node.body) or all(map(_only_checks, node.body)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func).rpartition(".")[2] in _MESSAGES
    return isinstance(node, ast.Assert | ast.Raise)


def _always_raises(body: list[ast.stmt]) -> bool:
    nodes = (node for statement in body for node in ast.walk(statement))
    leaves = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)
    return isinstance(body[-1], ast.Raise) and not leaves
