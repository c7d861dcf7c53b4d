"""Decides whether two written answers are equal.

Numbers are compared exactly, as fractions, so the result doesn't depend on their magnitude. Math-Verify compares
everything else: expressions, equations, sets, intervals and matrices.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from rnowflow_plugins.rewards.math_notation import (
    NUMBER,
    SCALES,
    Quantity,
    currencies,
    normalised,
    quantity,
    without_wrappers,
)

_MAX_CHARACTERS = 1000
_SECONDS = 5
_ROUNDED_DIGITS = 5
_FLOAT_NOISE = Fraction(5, 10**7)
_SIGNED = re.compile(rf"(?P<sign>[-+]?) ?{NUMBER.pattern}\.?")
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?|\d+/\d+/\d+")
_RANGE = re.compile(r"\d+(?:-\d+)+")
_CLOCK = re.compile(r"\d{1,2}:\d{1,2}")


def are_equal(gold: str, answer: str, question: str = "") -> bool:
    """Compare an answer with the gold. `question` tells whether a bare number is meant in millions or percent."""
    if len(answer) > max(_MAX_CHARACTERS, 2 * len(gold)):
        return False
    if currencies(gold) and currencies(answer) and currencies(gold).isdisjoint(currencies(answer)):
        return False
    has_text, answer_has_text = (without_wrappers(side) != side.strip() for side in (gold, answer))
    gold, answer = normalised(gold), normalised(answer)
    if gold.replace(" ", "") == answer.replace(" ", ""):
        return True
    if re.fullmatch(r"\\\{[^(\[]*", gold) and re.fullmatch(r"[(\[][^()]*,[^()]*[)\]]", answer):
        return False  # a set is neither a pair nor an interval
    expected = quantity(gold, expect_unit=has_text, has_text=has_text)
    answer = _answer_side(answer, expected.latex)
    if "=" not in answer and re.fullmatch(r"\\?[a-zA-Z]+(?:_\S+)? ?=[^=,]+", gold):
        expected = quantity(gold.partition("=")[2].strip(), expect_unit=has_text, has_text=has_text)
    given = quantity(answer, expect_unit=True, has_text=answer_has_text)
    if _equal_quantities(expected, given, question):
        return True
    # What looked like a unit may be a variable, as in 2m.
    has_variables = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", expected.latex)
    return bool(has_variables) and given.latex != answer and _equal_values(expected.latex, answer)


def _answer_side(answer: str, gold: str) -> str:
    r"""Reduce `x = 1/3 \approx 0.33` to its last side for a plain number, and otherwise to its last exact side."""
    if re.search(r"[,<>]|\\[lg]e|\b(?:or|and)\b", answer):
        return answer
    exact, *approximations = answer.split(r"\approx")
    if approximations and (_SIGNED.fullmatch(gold) or not re.search(r"[\d\\]", exact)):
        return approximations[-1].strip()
    return (exact if "=" in gold else exact.rpartition("=")[2]).strip()


def _equal_quantities(gold: Quantity, answer: Quantity, question: str) -> bool:
    if not gold.may_share_unit(answer):
        return False
    if gold.scale == answer.scale:
        return _equal_values(gold.latex, answer.latex)
    gold_scale, answer_scale = (SCALES.get(side.scale or "", Fraction(1)) for side in (gold, answer))
    if _equal_values(gold.latex, answer.latex, answer_scale / gold_scale):
        return True
    if gold.scale and answer.scale:
        return False
    # 40% answers "what percent?" with the gold 40. A gold such as 0.4 is a share, unless the question says so.
    scale = gold.scale or answer.scale or ""
    is_implied = scale in question.lower().replace("%", "percent") or (
        scale == "percent" and not re.match(r"-?0?\.", gold.latex)
    )
    return is_implied and _equal_values(gold.latex, answer.latex)


def _equal_values(gold: str, answer: str, factor: Fraction = Fraction(1)) -> bool:
    """Tell whether `gold` equals `answer` times `factor`."""
    if factor == 1 and (gold == answer or (_CLOCK.fullmatch(gold) and _CLOCK.fullmatch(answer))):
        return gold == answer
    if _RANGE.fullmatch(gold) or _DATE.fullmatch(gold) or _DATE.fullmatch(answer):  # these are not arithmetic
        return factor == 1 and gold == re.sub(r" ?(?:-+|to) ?", "-", answer)
    if re.fullmatch(r"-?\d+,\d+ -?\d+\.\d+|-?\d+\.\d+ -?\d+,\d+", f"{gold} {answer}"):
        gold, answer = gold.replace(",", "."), answer.replace(",", ".")  # a decimal comma
    gold_number, answer_number = _number(gold), _number(answer)
    tolerance = max(_tolerance(gold), _tolerance(answer) * factor)
    if gold_number is not None and answer_number is not None:
        return abs(gold_number - answer_number * factor) <= tolerance

    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout
    from sympy import Rational

    def compare() -> tuple[Any, Any, bool]:
        expected, given = _parse_latex(gold), _parse_latex(answer)
        if not tolerance and factor == 1:
            return expected, given, False
        expected, given = (
            Rational(number) if number is not None else expression
            for number, expression in [(gold_number, expected), (answer_number, given)]
        )
        given = given * Rational(factor)
        return expected, given, bool(tolerance and abs((expected - given).evalf(30)) <= Rational(tolerance))

    try:
        expected, given, is_close = timeout(_SECONDS)(compare)()
    except (Exception, TimeoutException):  # the parser raises plain Exceptions for what is not mathematics
        return False
    # Math-Verify takes a difference below 10**-numeric_precision for 0.
    return is_close or bool(
        verify(expected, given, numeric_precision=300, allow_set_relation_comp=True, timeout_seconds=_SECONDS)
    )


def _number(latex: str) -> Fraction | None:
    match = _SIGNED.fullmatch(latex)
    return Fraction(f"{match['sign']}{match['mantissa']}e{match['exponent'] or 0}") if match else None


def _tolerance(latex: str) -> Fraction:
    """Return how far from a long decimal, such as 0.33333, the value that it rounds may be. Others are exact."""
    if not ((match := _SIGNED.fullmatch(latex)) and _is_rounded(match["mantissa"])):
        return Fraction(0)
    half_last_digit = Fraction(5, 10 ** (len(match["mantissa"].partition(".")[2]) + 1))
    noise = _FLOAT_NOISE * min(Fraction(match["mantissa"]), Fraction(1))
    return max(half_last_digit, noise) * Fraction(10) ** int(match["exponent"] or 0)


def _is_rounded(mantissa: str) -> bool:
    decimals, significant = mantissa.partition(".")[2], mantissa.replace(".", "").lstrip("0")
    return min(len(decimals), len(significant)) >= _ROUNDED_DIGITS


@lru_cache(maxsize=256)
def _parse_latex(latex: str) -> Any:
    from latex2sympy2_extended import NormalizationConfig, latex2sympy

    # The parser can't read a percent sign under the ANTLR runtime that Hydra pins, and its own list of units
    # would turn 2ab into 2.
    latex = re.sub(r" ?percent\b", r"\\cdot\\frac{1}{100}", re.sub(r" ?degrees?\b", "", latex))
    settings = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    is_real = not re.search(r"(?<![a-zA-Z])i(?![a-zA-Z])", latex)
    return latex2sympy(NUMBER.sub(_as_fraction, latex), is_real=is_real, normalization_config=settings)


def _as_fraction(number: re.Match[str]) -> str:
    """Math-Verify rounds decimals to six places, which suits only a long decimal of ordinary size."""
    value = Fraction(number[0])
    if not number["exponent"] and _is_rounded(number["mantissa"]) and value >= Fraction(1, 100):
        return number[0]
    return str(value) if value.denominator == 1 else rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"
