"""Results on standard output, as JSON or as lines of text."""

import json
import re
from collections.abc import Iterable
from typing import Any

from routecast.cli.advice import convert_keywords_to_flags

# Names from files could hold control characters, which a terminal would interpret.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def print_result(document: Any, lines: Iterable[str], *, as_json: bool) -> None:
    """Print `document` as JSON if `as_json`, and otherwise `lines`, which may be a generator."""
    if as_json:
        print(json.dumps(document, indent=2))
        return
    for line in lines:
        print(_CONTROL.sub("?", convert_keywords_to_flags(line)), flush=True)


def format_number(value: float | None, specification: str) -> str:
    """Format `value` by a format specification, or give "-" for None."""
    return "-" if value is None else format(value, specification)
