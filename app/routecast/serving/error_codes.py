"""The `code` that a reply has for each kind of error."""

from irl_core.errors import NoMatchError, NoModelError, NoRouteError, NoSegmentError, TooBigError

DEFAULT_ERROR_CODE = "InvalidValue"
_ERROR_CODES = {
    TooBigError: "TooBig",
    NoSegmentError: "NoSegment",
    NoMatchError: "NoMatch",
    NoRouteError: "NoRoute",
    NoModelError: "NoModel",
}


def get_error_code(error: Exception) -> str:
    """Return the `code` that an error response has for `error`."""
    codes = (code for error_type, code in _ERROR_CODES.items() if isinstance(error, error_type))
    return next(codes, DEFAULT_ERROR_CODE)
