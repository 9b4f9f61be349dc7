"""The options for reading trips. The command line derives its flags from `ReadOptions`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from typing import Any, Literal, Self, TypedDict, get_args

from irl_core.errors import InputError
from irl_core.ingest.roles import FILE_NAME_COLUMN, ROLES

DateOrder = Literal["dmy", "mdy", "ymd"]


def _declare_option[T](default: T, description: str) -> T:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class ReadOptions:
    """How to read trips. A field that has a description is a public option; see docs/formats.md.

    Raises:
        InputError: A value has the wrong type or is out of range.
    """

    columns: Mapping[str, str | int] = field(
        default_factory=dict,
        metadata={
            "description": f"The column for a role: its name, its position from 1, or "
            f"{FILE_NAME_COLUMN} for the file's name. Roles: {', '.join(ROLES)}."
        },
    )
    context: tuple[str, ...] = field(
        default=(), metadata={"description": "A column to keep as context."}
    )
    context_is_optional: bool = False  # whether a file may lack the context columns
    crs: str | None = _declare_option(None, "The coordinate reference system, such as EPSG:3763.")
    time_zone: str | None = _declare_option(
        None, "The zone of times that have no UTC offset. By default, the map's zone."
    )
    date_order: DateOrder | None = field(
        default=None,
        metadata={"description": "The order of day, month and year in dates such as 01/02/24."},
    )
    polyline_precision: int = _declare_option(5, "The decimal digits of encoded polylines.")
    interval: float | None = _declare_option(None, "Seconds between the fixes of a one-row trip.")
    stop_seconds: float = _declare_option(300.0, "A longer stop ends a trip.")
    stop_metres: float = _declare_option(50.0, "The radius within which a vehicle is stopped.")
    gap_seconds: float = _declare_option(600.0, "A longer gap between fixes ends a trip.")
    coordinate_scale: float | None = _declare_option(
        None, "The divisor of integer latitudes and longitudes, such as 1e7."
    )
    encoding: str | None = _declare_option(
        None, "The encoding of text files, such as cp1252 or utf-16. By default, UTF-8."
    )

    def __post_init__(self) -> None:
        self._validate_columns()
        if self.date_order not in (None, *get_args(DateOrder)):
            raise InputError(f"`date_order=...` must be dmy, mdy or ymd, not {self.date_order!r}")
        if self.polyline_precision not in (5, 6, 7):
            raise InputError("`polyline_precision=...` must be 5, 6 or 7")
        for name in ("interval", "coordinate_scale"):
            value = getattr(self, name)
            if value is not None and not (_is_positive_number(value) and math.isfinite(value)):
                raise InputError(f"`{name}=...` must be a finite number above 0, not {value!r}")
        for name in ("stop_seconds", "stop_metres", "gap_seconds"):
            value = getattr(self, name)
            if not _is_positive_number(value):
                raise InputError(f"`{name}=...` must be a number above 0, not {value!r}")
        if self.encoding is not None:
            _validate_encoding(self.encoding)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the options for a caller's keyword arguments. `context` may be one name.

        Raises:
            InputError: A keyword is unknown, or its value is invalid.
        """
        option_names = [option.name for option in fields(cls) if option.metadata]
        for keyword in keywords:
            if keyword not in option_names:
                suggestions = get_close_matches(keyword, option_names) or option_names
                raise InputError(
                    f"unknown keyword argument {keyword!r}; expected {' or '.join(suggestions)}"
                )
        context = keywords.get("context") or ()
        if isinstance(context, str):
            context = [context]
        if not isinstance(context, Sequence) or not all(isinstance(name, str) for name in context):
            raise InputError("`context=...` must be a column name, or a list of column names")
        return cls(**{**keywords, "context": tuple(context)})

    def _validate_columns(self) -> None:
        if not isinstance(self.columns, Mapping):
            raise InputError('`columns=...` must map roles to columns: `columns={"lat": "NAME"}`')
        for role, column in self.columns.items():
            if role not in ROLES:
                raise InputError(
                    f"`columns=...`: {role!r} is not a role; use one of {', '.join(ROLES)}"
                )
            if not isinstance(column, str | int | None):
                raise InputError(f"`columns=...`: the {role} must be a column name or a position")


class OptionKeywords(TypedDict, total=False):
    """The public options as keyword arguments, for type checkers, which cannot derive them."""

    columns: Mapping[str, str | int]
    context: Sequence[str]
    crs: str | None
    time_zone: str | None
    date_order: DateOrder | None
    polyline_precision: int
    interval: float | None
    stop_seconds: float
    stop_metres: float
    gap_seconds: float
    coordinate_scale: float | None
    encoding: str | None


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, Real) and float(value) > 0


def _validate_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError, TypeError, ValueError:
        raise InputError(
            f'{encoding!r} is not a text encoding; pass one such as `encoding="cp1252"`'
        ) from None
