"""Declared mappings between the keys of a stored document and the fields of a Python type."""

from collections.abc import Callable
from typing import Any

from irl_core.utils.archive import Document


class Schema[Record]:
    """The stored form of a named tuple or dataclass.

    Each keyword is a stored key, which is part of the file format. Its value is the name of the
    Python field, which may change freely; for a nested record, that name and the record's schema.
    A nested record may be None.
    """

    def __init__(
        self, record_type: Callable[..., Record], /, **fields: str | tuple[str, Schema[Any]]
    ) -> None:
        self._record_type = record_type
        self._fields: dict[str, tuple[str, Schema[Any] | None]] = {
            key: (field, None) if isinstance(field, str) else field for key, field in fields.items()
        }

    def encode(self, record: Record) -> Document:
        """Return the declared fields of `record` by their stored keys."""
        document = {}
        for key, (field_name, schema) in self._fields.items():
            value = getattr(record, field_name)
            document[key] = schema.encode(value) if schema and value is not None else value
        return document

    def decode(self, document: Document, **other_fields: Any) -> Record:
        """Build a record from `document`, with `other_fields` for those that are not declared.

        A named tuple's field whose default is None may be absent, as it is from older files.
        """
        defaults = getattr(self._record_type, "_field_defaults", {})
        values = {}
        for key, (field_name, schema) in self._fields.items():
            is_optional = field_name in defaults and defaults[field_name] is None
            if is_optional and document.get(key) is None:
                continue
            values[field_name] = schema.decode(document[key]) if schema else document[key]
        return self._record_type(**values, **other_fields)
