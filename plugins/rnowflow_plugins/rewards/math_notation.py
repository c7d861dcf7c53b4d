"""Reduces the many ways to write an answer to one LaTeX expression, a scale such as percent, and a unit."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

SCALES = {
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
NUMBER = re.compile(r"(?<![\d.])(?P<mantissa>\d+(?:\.\d+)?|\.\d+)(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?")

_SPELLINGS = (
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|inch inches"
    "|ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|lb pound|oz ounce"
    "|ml milliliter millilitre|L l liter litre|ms millisecond|s sec second|min minute|h hr hour|day|week"
    "|month|year yr|cent|dollar usd|am|pm|mph|km/h kph kmph"
    "|m/s|N newton|J joule|kj|W watt|kw|V volt|C coulomb|hz|pa|mol|K kelvin|degree deg|rad radian"
)
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split("|") for name in names.split()}
_SYMBOLS = str.maketrans(
    {
        "\u2212": "-",
        "\u2013": "-",
        "\xd7": r"\times ",
        "·": r"\cdot ",
        "\u22c5": r"\cdot ",
        "÷": "/",
        "\u2044": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≈": r"\approx ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "\u222a": r"\cup ",
        "°": r"^\circ ",
    }
)
_WRAPPER = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|bm)\s*\{([^{}]*)\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|[a-z]))", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)(?![a-zA-Z])", r"\\\1"),
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
        (r"\{,\}", "."),
        (r"(?<!\\)\\[,;:! ]|~|\\q?quad|\\displaystyle|\\(?:left|right)(?![a-zA-Z])", " "),
        (r"<=|\\leqslant", r"\\le "),
        (r">=|\\geqslant", r"\\ge "),
        (r"(?<= )!=", r"\\ne "),
        (r"\\lt\b", "<"),
        (r"\\gt\b", ">"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\^\s*(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?<=\d)\s*(?:\\times|\\cdot|[x*])\s*10\s*\^\s*[{(]\s*([-+]?)\s*(\d{1,3})\s*[})]", r"e\1\2"),
        (r"\^\s*\{?\s*\\circ\s*\}?|\\degree\b", " degree "),
        (r"\\?%|\bper cent\b|\bpct\b|\bpercentage\b", " percent "),
        (r"\b([ap])\.m\b\.?", r"\1m"),
        (r"^(?:about|approximately|roughly|exactly|Rs\.?|USD|\\approx|=)\s*", ""),
        (r"\s+", " "),
    ]
]
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+|(?:,\d\d)+,\d{3})(?!\d|,\d)")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_WORD = r"(?!(?:or|and|not|more|less|pi)\b)[^\W\d_]+\.?(?:\^\{-?\d\})?"
_SUFFIX = re.compile(
    rf"(?<=[\d}})\]a-z])(?P<gap> ?)(?P<words>(?<![\\a-zA-Z]){_WORD}(?:(?: ?/ ?| |-){_WORD}){{0,5}})$"
)


@dataclass(frozen=True)
class Quantity:
    """An answer, such as `2.5 million km`, taken apart."""

    latex: str
    scale: str | None = None
    """A key of `SCALES`."""
    unit: str | None = None
    """Set only for a unit of measure or a number's base. What is being counted ("apples") is dropped."""


def without_wrappers(text: str) -> str:
    r"""Replace `\text{...}` and its like by their content."""
    while (unwrapped := _WRAPPER.sub(r" \1", text)) != text:
        text = unwrapped
    return text.strip()


def plain(text: str, *, keep_lines: bool = False) -> str:
    """Remove math delimiters, currency signs, Markdown emphasis and a closing full stop."""
    text = re.sub(r"(?<=[\w)])\*\*(?=[\d(-])", "^", without_wrappers(text))
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]|\*\*|`|[€£¥₹]", "", text)
    return (text if keep_lines else " ".join(text.split())).strip().removesuffix(".").strip()


def normalised(text: str) -> str:
    """Rewrite Unicode, spacing, digit grouping and scientific notation, each in one way."""
    text = re.sub(r"[\u2070\u2074-\u207b¹²³]+", r"^{\g<0>}", plain(text))
    text = unicodedata.normalize("NFKC", re.sub(r"[¼-¾\u2153-\u215e]", r" \g<0>", text)).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text.strip())
    if not re.search(r"[(\[]|\\\{", text):  # in brackets, as in (1,200), a comma separates elements
        text = _GROUPED.sub(lambda digits: re.sub("[, ]", "", digits[0]), text)
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text)
    text = re.sub(r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"(?<=\d) (?=\d)", ", ", text)  # numbers side by side are a list, never a product
    return _REPEATING.sub(_repeating_as_fraction, text).strip()


def quantity(latex: str, *, expect_unit: bool) -> Quantity:
    """Split off a trailing scale and unit. A possible product, such as `5m`, is split only if `expect_unit`."""
    if base := re.fullmatch(r"(\d+)_\{?(\d+)\}?", latex):
        return Quantity(base[1], unit=f"base {base[2]}")
    if not (suffix := _SUFFIX.search(latex)):
        return Quantity(latex)
    value = latex[: suffix.start()]
    words = suffix["words"].replace(" / ", "/").replace(".", "").split()
    scale = words.pop(0).lower() if words[0].lower() in SCALES else None
    unit = _unit(words)
    name = words[0].partition("^")[0] if words else ""
    if scale or (suffix["gap"] and (len(name) > 2 or not name.isascii())) or (unit and len(name) > 1):
        return Quantity(value, scale, unit)
    is_numeric = not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", NUMBER.sub("", value))
    if unit and is_numeric and (expect_unit or (suffix["gap"] and NUMBER.fullmatch(value))):
        return Quantity(value, unit=unit)
    return Quantity(value if expect_unit and is_numeric and suffix["gap"] and len(name) == 2 else latex)


def _unit(words: list[str]) -> str | None:
    power = {"square": "^{2}", "sq": "^{2}", "cubic": "^{3}"}.get(words[0], "") if words else ""
    names = re.sub(r" per ", "/", " ".join(words[bool(power) :])).partition(" ")[0]
    name, caret, exponent = names.partition("^")
    spelled = [part.lower() if len(part) > 1 else part for part in name.split("/")]
    parts = [_UNITS.get(part) or _UNITS.get(part.removesuffix("s")) for part in spelled]
    known = "/".join(part for part in parts if part) + (power or caret + exponent)
    return {"mi/h": "mph"}.get(known, known) if parts[0] else None


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(repeated), 10 ** len(fixed) * (10 ** len(repeated) - 1))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
