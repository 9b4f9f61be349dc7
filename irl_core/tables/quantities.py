"""Numbers as people type them: with digit grouping, a decimal comma or a unit."""

import re
from collections.abc import Mapping

import polars as pl


def _expand_spellings(factors: Mapping[str, float]) -> dict[str, float]:
    return {unit: factor for spellings, factor in factors.items() for unit in spellings.split()}


# "m" is no duration: it could mean minutes, months or metres.
SECONDS_PER_UNIT = _expand_spellings(
    {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1.0,
        "min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
    }
)
METRES_PER_UNIT = _expand_spellings(
    {
        "m metre metres meter meters": 1.0,
        "km kilometre kilometres kilometer kilometers": 1000.0,
        "ft foot feet": 0.3048,
        "mi mile miles": 1609.344,
    }
)
KMH_PER_UNIT = _expand_spellings({"km/h kmh kph kmph": 1.0, "mph mi/h": 1.609344, "m/s mps": 3.6})

_QUANTITY = (
    r"^(?<prefix>\p{Sc}|[A-Z]{3} )? ?(?<sign>[+-]?)"
    r"(?<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?<exponent>[eE][+-]?\d+)?"
    r" ?(?<suffix>[\p{L}\p{Sc}%°][\p{L}/.]{0,15})?$"
)
# One separator before exactly three digits is either a decimal mark or digit grouping.
_AMBIGUOUS_DIGITS = r"^[1-9]\d{0,2}[.,]\d{3}$"


def split_quantities(text: pl.Series) -> pl.DataFrame:
    """Split cells such as `-1,200.5 min` into their parts, and read the digits both ways.

    Returns:
        One row per cell, with the columns `digits` (as written), `unit` (lower case),
        `point_value` and `comma_value` (the value if the decimal mark is a point or a comma), and
        `is_ambiguous`. A value is null if the cell is not valid in that convention.
    """
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.is_finite().sum() == text.count():
        return _split_float_literals(text, numbers)
    normalized = text.str.normalize("NFKC").str.replace_many(["−", "\u2019"], ["-", "'"])
    parts = normalized.str.strip_chars(' "').str.extract_groups(_QUANTITY).struct.unnest()
    unit = pl.concat_str("prefix", "suffix", ignore_nulls=True).str.strip_chars(" .")
    return parts.select(
        "digits",
        unit=pl.when(unit != "").then(unit.str.to_lowercase()),
        point_value=_parse_digits(decimal_mark=".", group_mark=","),
        comma_value=_parse_digits(decimal_mark=",", group_mark="."),
        is_ambiguous=pl.col("digits").str.contains(_AMBIGUOUS_DIGITS).fill_null(False),
    )


def _split_float_literals(text: pl.Series, numbers: pl.Series) -> pl.DataFrame:
    """The fast path of `split_quantities`, for cells that all have Python's float syntax."""
    digits = text.str.strip_chars_start("+-")
    is_ambiguous = digits.str.contains(_AMBIGUOUS_DIGITS).fill_null(False)
    has_point = digits.str.contains(".", literal=True)
    return pl.select(
        digits=digits,
        unit=pl.Series(dtype=pl.String).clear(len(text)),
        point_value=numbers,
        comma_value=pl.when(is_ambiguous)
        .then((numbers * 1000).round())
        .when(~has_point)
        .then(numbers),
        is_ambiguous=is_ambiguous,
    )


def _parse_digits(decimal_mark: str, group_mark: str) -> pl.Expr:
    group = f"[{group_mark}' ]"
    # Groups of two digits before the last group are the Indian convention: 12,34,567.
    pattern = rf"^(\d*|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})([{decimal_mark}]\d*)?$"
    digits = pl.col("digits").str.replace_all(group, "").str.replace(",", ".", literal=True)
    literal = pl.concat_str("sign", digits, "exponent", ignore_nulls=True)
    value = literal.cast(pl.Float64, strict=False)
    return pl.when(pl.col("digits").str.contains(pattern) & value.is_finite()).then(value)


def find_decimal_marks(quantities: pl.DataFrame) -> set[str]:
    """Return the decimal marks that the result of `split_quantities` proves to be in use."""
    is_point_valid = quantities["point_value"].is_not_null()
    is_comma_valid = quantities["comma_value"].is_not_null()
    marks = set()
    if (is_point_valid & ~is_comma_valid).any():
        marks.add(".")
    if (is_comma_valid & ~is_point_valid).any():
        marks.add(",")
    return marks


def find_bracketed_unit(header: str) -> str | None:
    """Return the lower-case text in brackets, such as `min` for `Penalty (in min.)`, or `None`."""
    groups = re.findall(r"[(\[]([^()\[\]]*)[)\]]", header.casefold())
    return " ".join(groups).strip(" .").removeprefix("in ") or None
