"""Translation of the advice in error messages from Python keywords to command-line flags.

The library names an option as a keyword argument in backticks, such as `time_zone="UTC"`.
"""

import re

_KEYWORD = re.compile(r"`([a-z_]+)=([^`]*)`")
_MAPPING_ITEM = re.compile(r'"([^"]*)": "?([^",}]*)')
_FLAGS = {"columns": "--column", "fixed": "--fix"}  # where the flag is not the keyword's name


def convert_keywords_to_flags(message: str) -> str:
    """Return `message` with `time_zone="UTC"` written as --time-zone UTC, and so on."""
    return _KEYWORD.sub(lambda match: _format_flag(match[1], match[2]), message)


def _format_flag(keyword: str, value: str) -> str:
    flag = _FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    if value.startswith("{"):
        return " ".join(f"{flag} {key}={item}" for key, item in _MAPPING_ITEM.findall(value))
    if value == "False":
        return "--no-" + flag.removeprefix("--")
    if value in ("", "...", "True"):
        return flag
    return f"{flag} {value.strip('"')}"
