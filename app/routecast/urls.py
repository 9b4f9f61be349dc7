"""Recognition of fsspec URLs."""

import re
from pathlib import Path
from typing import Any

_URL = re.compile(r"[a-z][a-z0-9+]+(::.*)?://")
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*")
_FILE_SCHEME = "file://"


def is_url(source: Any) -> bool:
    """Return whether `source` is a string that starts with a protocol, such as `s3://`."""
    return isinstance(source, str) and bool(_URL.match(source))


def remove_credentials(text: str) -> str:
    """Return `text` without the user, password and query of a URL, which may be secret."""
    return _CREDENTIALS.sub("", text)


def convert_file_url(source: Any) -> Any:
    """Return the local path of a `file://` URL as a string, and any other `source` unchanged."""
    if is_url(source) and source.startswith(_FILE_SCHEME):
        return str(Path(source.removeprefix(_FILE_SCHEME)).expanduser())
    return source
