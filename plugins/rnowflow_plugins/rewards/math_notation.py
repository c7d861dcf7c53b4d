"""Reduces the many ways to write an answer to one LaTeX expression, a scale such as percent, and a unit."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

SCALES = {
    "percent": Fraction(1, 100),
    "dozen": Fraction(12),
    "hundred": Fraction(100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
NUMBER = re.compile(r"(?<![\d.])(?P<mantissa>\d+(?:\.\d+)?|\.\d+)(?:[eE](?P<exponent>[-+]?\d{1,4})(?!\d))?")

_SPELLINGS = (
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|inch inches"
    "|ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|lb pound|oz ounce"
    "|ml milliliter millilitre|L l liter litre|ms millisecond|s sec second|min minute|h hr hour|day|week"
    "|month|year yr|cent|dollar usd|am|pm|mi/h mph|km/h kph kmph"
    "|N newton|J joule|kj|W watt|kw|V volt|C coulomb|hz|pa|mol|K kelvin|degree deg|rad radian"
    "|A amp ampere|M molar|T tesla|u amu|ohm|kpa|mpa|nm|ev|kb|mb|gb|khz|mhz|celsius|fahrenheit"
)
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split("|") for name in names.split()}
_PREFIXED = re.compile(r"([GMkmnμ])(W|V|J|Pa|Hz|eV|N|A|C|F|mol)")
_CURRENCIES = {
    "dollar": r"\\\$|^[^$]*\$[^$]*$|\b(?:dollars?|USD)\b",  # two bare signs enclose a formula
    "cent": r"¢|\bcents?\b",
    "euro": r"€|\b(?:euros?|EUR)\b",
    "pound": r"£|\\pounds|\bGBP\b",
    "yen": r"¥|\b(?:yen|yuan)\b",
    "rupee": r"₹|\b(?:rupees?|Rs)\b",
}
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
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|bm|boldsymbol|(?:text)?color\{\w+\})"
    r"\s*\{((?:[^{}]|(?<=\^)\{[^{}]*\})*+)\}"
)
_UNIT_POWER = r"[a-zA-Z]+(?:\^\{\d\})?"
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
        (r"(?<=[\d} ])\\Omega$", " ohm"),
        (r"(?<=\d) +\\mu +(?=[a-zA-Z]$)", " micro"),
        (r"\^\s*(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?<=\d)\s*(?:\\times|\\cdot|[x*])\s*10\s*\^\s*[{(]\s*([-+]?)\s*(\d{1,4})\s*[})]", r"e\1\2"),
        (r"\^\s*\{?\s*\\circ\s*\}?|\\degree\b", " degree "),
        (r"\\?%|\bper cent\b|\bpct\b|\bpercentage\b", " percent "),
        (r"\b([ap])\.m\b\.?", r"\1m"),
        (r"^(?:about|approximately|roughly|exactly|Rs\.?|USD|\\approx|=)\s*", ""),
        (r"\s+", " "),
        (r"\bdeg(?:rees?)? (?:C|[cC]elsius)\b", "celsius"),
        (r"\bdeg(?:rees?)? (?:F|[fF]ahrenheit)\b", "fahrenheit"),
        (r"(?<=[a-z]{2}) squared$", "^{2}"),
        (r"(?<=\d) and (?:a|one)[ -]half\b", r"\\frac{1}{2}"),
        (r"(?<=\d)(?:\^\{)? ?(?:th|(?<=1)st|(?<=2)nd|(?<=3)rd)\}?$", ""),
        (r"(?<=\d) \(([a-zA-Z]{3,}(?: [a-zA-Z]+)*)\)$", r" \1"),  # 2 (apples)
        (rf"^([-\d.e]+) \\frac\{{ ?({_UNIT_POWER})\}}\{{ ?({_UNIT_POWER})\}}$", r"\1 \2/\3"),
        (rf"(?<=[a-zA-Z])/\( ?({_UNIT_POWER})(?: ?\\cdot)? ({_UNIT_POWER})\)$", r"/\1/\2"),  # J/(mol K)
    ]
]
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+|(?:,\d\d)+,\d{3})(?!\d|,\d)")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_WORD = (
    r"(?!(?:or|and|not|more|less|pi|squared|cubed|factorial|halves|thirds|(?:four|fif|six|eigh|ten)ths"
    r"|(?:hundred|thousand)ths)\b)[^\W\d_]+\.?(?:\^\{-?\d\})?"
)
_SUFFIX = re.compile(
    rf"(?<=[\d}})\]a-z])(?P<gap> ?)"
    rf"(?P<words>(?<![\\a-zA-Z]){_WORD}(?:(?: ?/ ?| ?\\cdot | |-){_WORD}){{0,5}})$"
)


@dataclass(frozen=True)
class Quantity:
    """An answer such as `2.5 million km`, split into its value, scale and unit."""

    latex: str
    scale: str | None = None
    """A key of `SCALES`."""
    unit: str | None = None
    """Set only for a unit of measure or a number's base. What is being counted ("apples") is dropped."""

    def may_share_unit(self, other: "Quantity") -> bool:
        """Tell whether the units agree, as far as they are given. Plain degrees may be on either scale."""
        units = {self.unit, other.unit} - {None}
        return len(units) < 2 or units in ({"degree^1", "celsius^1"}, {"degree^1", "fahrenheit^1"})


def without_wrappers(text: str) -> str:
    r"""Replace `\text{...}` and its like by their content."""
    while (unwrapped := _WRAPPER.sub(r" \1", text)) != text:
        text = unwrapped
    return text.strip()


def currencies(text: str) -> set[str]:
    return {name for name, pattern in _CURRENCIES.items() if re.search(pattern, text)}


def plain(text: str, *, keep_lines: bool = False) -> str:
    """Remove math delimiters, currency signs, Markdown emphasis and a closing full stop."""
    text = re.sub(r"(?<=[\w)])\*\*(?=[\d(-])", "^", without_wrappers(text))
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]|\*\*|`|[€£¥₹]", "", text)
    return (text if keep_lines else " ".join(text.split())).strip().removesuffix(".").strip()


def normalised(text: str) -> str:
    """Rewrite Unicode symbols, spacing, digit grouping and scientific notation in a canonical form."""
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


def quantity(latex: str, *, expect_unit: bool, has_text: bool) -> Quantity:
    r"""Split off a trailing scale and unit.

    A known unit that may be a product, as in `5m`, is split only if `expect_unit`. Two unknown letters, as in
    `2 xy`, are split only if the answer `has_text`, that is, a `\text{}` group or its like.
    """
    if base := re.fullmatch(r"(\d+)_\{?(\d+)\}?", latex):
        return Quantity(base[1], unit=f"base {base[2]}")
    if not (suffix := _SUFFIX.search(latex)):
        return Quantity(latex)
    value = latex[: suffix.start()]
    words = suffix["words"].replace(r"\cdot", " ").replace("/", " per ").replace(".", "").split()
    scales = [word.lower().removesuffix("s") for word in words[:2]]
    if len(scales) == 2 and set(scales) <= SCALES.keys():
        return Quantity(latex)
    scale = scales[0] if scales[0] in SCALES else None
    words = words[bool(scale) :]
    unit = _unit(words)
    name = words[0].partition("^")[0] if words else ""
    if scale or (suffix["gap"] and (len(name) > 2 or not name.isascii())) or (unit and len(name) > 1):
        return Quantity(value, scale, unit)
    if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", NUMBER.sub("", value)):
        return Quantity(latex)
    if suffix["gap"]:
        is_unit = (
            (expect_unit or NUMBER.fullmatch(value)) if unit else name == "in" or (has_text and len(name) == 2)
        )
    else:
        is_unit = unit and expect_unit and name not in ("A", "M", "T", "u")
    return Quantity(value, unit=unit) if is_unit else Quantity(latex)


def _unit(words: list[str]) -> str | None:
    """Return a canonical form of the unit that the words start with, so that `m/s` equals `m s^{-1}`."""
    powers: Counter[str] = Counter()
    sign = power = 1
    for word in words:
        name, _, exponent = word.partition("^")
        if word == "per" and powers:
            sign = -1
        elif word in ("square", "sq", "cubic"):
            power = 3 if word == "cubic" else 2
        elif known := _unit_name(name):
            numerator, _, denominator = known.partition("/")
            powers[numerator] += sign * power * int(exponent.strip("{}") or 1)
            powers[denominator] -= bool(denominator)
            power = 1
        elif len(name) == 1 and name != "a" and len(words[0].partition("^")[0]) == 1:
            return None  # 2 m n is a product
        else:
            break
    return " ".join(f"{name}^{power}" for name, power in sorted(powers.items()) if name) or None


def _unit_name(word: str) -> str | None:
    if prefixed := _PREFIXED.fullmatch(word):
        return ("milli" if prefixed[1] == "m" else prefixed[1].lower()) + prefixed[2].lower()
    word = word.lower() if len(word) > 1 else word
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(repeated), 10 ** len(fixed) * (10 ** len(repeated) - 1))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
