"""Tells from a reward's source whether it is a pure penalty: one that can subtract, but never add.

Scores alone can't tell: a penalty of 0 beside a right answer looks like a wrong answer beside a format reward.
Scores can show that this analysis is wrong, so `Rubric` uses both.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Flag, auto
from functools import reduce
from operator import or_

from rnowflow.project.sources import Source

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Inequalities = frozenset[tuple[str, str]]
"""Pairs of expressions (a, b) for which a <= b is known."""

_PENALTY_NAME = re.compile("penal|punish|overlong", re.IGNORECASE)


class _Sign(Flag):
    """The values that an expression may take, besides 0."""

    ZERO = 0
    NEGATIVE = auto()
    POSITIVE = auto()
    UNKNOWN = auto()


def is_penalty(name: str, sources: Mapping[str, Source]) -> bool | None:
    """Tell whether a reward is a pure penalty, or return None if neither its code nor its name shows that."""
    modules = [source.tree for source in sources.values()]
    sign = _SignAnalysis(modules).returned_by(name)
    if _Sign.POSITIVE in sign:
        return False
    return True if sign == _Sign.NEGATIVE or _PENALTY_NAME.search(name) else None


class _SignAnalysis:
    """Infers the sign of what a function returns, following names and calls within the project.

    A quantity that is negated or subtracted is assumed to be at least 0.
    """

    def __init__(self, modules: list[ast.Module]) -> None:
        self._globals = [node for module in modules for node in _nodes_in_scope(module)]
        self._following: set[ast.AST] = set()
        self._nonpositive_differences = set(_nonpositive_differences(modules))

    def returned_by(self, name: str) -> _Sign:
        functions = [node for node in self._globals if isinstance(node, _Function) and node.name == name]
        if len(functions) != 1:
            return _Sign.UNKNOWN
        scope = list(_nodes_in_scope(functions[0]))
        return self._any_of((node.value for node in scope if isinstance(node, ast.Return) and node.value), scope)

    def _any_of(self, nodes: Iterable[ast.AST], scope: list[ast.AST]) -> _Sign:
        return reduce(or_, (self._follow(node, scope) for node in nodes), _Sign.ZERO)

    def _follow(self, node: ast.AST, scope: list[ast.AST]) -> _Sign:
        if node in self._following:  # as in `score = score - 1`, whose other assignments are counted already
            return _Sign.ZERO
        self._following.add(node)
        sign = self._sign(node, scope)
        self._following.remove(node)
        return sign

    def _sign(self, node: ast.AST, scope: list[ast.AST]) -> _Sign:
        match node:
            case ast.Constant(value=int() | float() as number):
                return _Sign.POSITIVE if number else _Sign.ZERO
            case ast.Compare() | ast.UnaryOp(op=ast.Not()):
                return _Sign.POSITIVE
            case ast.UnaryOp(op=ast.USub()) | ast.AugAssign(op=ast.Sub()):
                return _Sign.NEGATIVE
            case ast.Await(value) | ast.AugAssign(op=ast.Add(), value=value):
                return self._follow(value, scope)
            case ast.IfExp(body=left, orelse=right) | ast.BinOp(left, ast.Add(), right):
                return self._any_of([left, right], scope)
            case ast.BinOp(
                ast.BinOp(ast.Constant(2), ast.Mult()) | ast.BinOp(_, ast.Mult(), ast.Constant(2)),
                ast.Sub(),
                ast.Constant(1),
            ):
                return _Sign.POSITIVE | _Sign.NEGATIVE  # a fraction, rescaled to the range from -1 to 1
            case ast.BinOp() if node in self._nonpositive_differences:
                return _Sign.NEGATIVE
            case ast.BinOp(ast.Constant(value=size), ast.Sub()) if size:
                return _Sign.UNKNOWN | _Sign.NEGATIVE  # `1 - length / limit` may never be above 0
            case ast.BinOp(left, ast.Sub()):
                return self._follow(left, scope) | _Sign.NEGATIVE
            case ast.BinOp(left, ast.Mult() | ast.Div(), right):
                factors = [self._follow(left, scope), self._follow(right, scope)]
                if factors.count(_Sign.NEGATIVE) == 1:
                    return _Sign.NEGATIVE
                return _Sign.POSITIVE if factors == [_Sign.POSITIVE] * 2 else _Sign.UNKNOWN
            case ast.Call(ast.Name("float" | "int" | "round"), [value, *_]):
                return self._follow(value, scope)
            case ast.Call(ast.Name("max"), [_, _, *_] as values):
                return self._any_of(values, scope)
            case ast.Call(ast.Name("min"), [_, _, *_] as values):
                signs = {self._follow(value, scope) for value in values}
                return _Sign.NEGATIVE if signs & {_Sign.ZERO, _Sign.NEGATIVE} else reduce(or_, signs)
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(value) | ast.ListComp(value)]):
                return self._follow(value, scope)
            case ast.Call(ast.Attribute(ast.Dict(values=values), "get"), [_, *default]):
                return self._any_of([*values, *default], scope)
            case ast.Call(ast.Name(name)):
                return self.returned_by(name)
            case ast.Name(name):
                for nodes in (scope, self._globals):
                    if assigned := list(_assigned(name, nodes)):
                        return self._any_of(assigned, nodes)
        return _Sign.UNKNOWN


def _nonpositive_differences(nodes: Iterable[ast.AST], known: _Inequalities = frozenset()) -> Iterator[ast.AST]:
    """Yield each `a - b` that is reached only after a condition has shown that a <= b."""
    for node in nodes:
        match node:
            case ast.BinOp(left, ast.Sub(), right) if (ast.unparse(left), ast.unparse(right)) in known:
                yield node
            case ast.IfExp(test, value, alternative):
                yield from _nonpositive_differences([value], known | _inequalities(test, holds=True))
                yield from _nonpositive_differences([alternative], known | _inequalities(test, holds=False))
            case ast.If(test, body, orelse):
                yield from _nonpositive_differences(body, known | _inequalities(test, holds=True))
                yield from _nonpositive_differences(orelse, known | _inequalities(test, holds=False))
                if isinstance(body[-1], ast.Return):
                    known |= _inequalities(test, holds=False)
            case _:
                yield from _nonpositive_differences(ast.iter_child_nodes(node), known)


def _inequalities(test: ast.expr, *, holds: bool) -> _Inequalities:
    match test:
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as operator], [right]):
            a, b = ast.unparse(left), ast.unparse(right)
            return frozenset([(a, b) if isinstance(operator, ast.Lt | ast.LtE) == holds else (b, a)])
    return frozenset()


def _nodes_in_scope(parent: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `parent`, without the bodies of the functions and classes that it defines."""
    for node in ast.iter_child_nodes(parent):
        yield node
        if not isinstance(node, _Function | ast.ClassDef | ast.Lambda):
            yield from _nodes_in_scope(node)


def _assigned(name: str, nodes: list[ast.AST]) -> Iterator[ast.AST]:
    """Yield the expressions assigned to `name`, or the whole statement if no single expression is its value."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, ast.expr() as value):
                if target == name:
                    yield value
            case ast.AugAssign(target) | ast.For(target) | ast.Assign([target]) | ast.NamedExpr(target):
                if any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(target)):
                    yield node
