"""The file manifest: which inbox files have been ingested, and which could not be."""

import logging
from collections.abc import Collection, Iterable, Sequence

from pydantic import BaseModel, ValidationError

from irl_core.errors import InputError
from irl_core.utils.hashing import compute_digest
from routecast.storage import layout
from routecast.storage.denylist import Denylist
from routecast.storage.filesystem import RemoteError
from routecast.storage.model_store import Store
from routecast.workflows.retrain.inbox import InboxFile

logger = logging.getLogger("routecast")


class FileStatus(BaseModel):
    """What was last done with a file. The field names are keys of `files.json`."""

    signature: str | None
    key: int  # a hash of its bytes
    conditions: str  # a digest of the map and settings under which it was read
    error: str | None = None  # why it could not be read
    anomaly: str | None = None  # why its trips were quarantined


class FileManifest(BaseModel):
    """The content of `files.json`. It only saves work: without it, every file is read again."""

    sources: list[str] = []  # digests of the items of `trips` that have been listed
    files: dict[str, FileStatus] = {}  # by a digest of the name, which may contain a driver id

    @classmethod
    def load(cls, store: Store) -> FileManifest:
        """Return the store's manifest, which is empty if it is absent, corrupt or of format 1."""
        try:
            return cls.model_validate(store.read_json(layout.FILE_MANIFEST))
        except RemoteError:
            raise
        except (InputError, ValidationError) as error:
            logger.warning("All trip files will be read again: %s", error)
            store.delete_file(layout.FILE_MANIFEST)
            return cls()

    def save(self, store: Store, files: Iterable[InboxFile], denylist: Denylist) -> None:
        """Write the status of `files`, and forget all others. Commit their trips first."""
        digests = {compute_digest(file.name) for file in files}
        self.files = {digest: status for digest, status in self.files.items() if digest in digests}
        store.write_json(layout.FILE_MANIFEST, denylist.redact_document(self.model_dump()))

    def get_status(self, file: InboxFile) -> FileStatus | None:
        """Return the status of `file`, or None if it has not been read under its name."""
        return self.files.get(compute_digest(file.name))

    def set_status(self, file: InboxFile, status: FileStatus) -> None:
        """Replace the status of `file`."""
        self.files[compute_digest(file.name)] = status

    def list_quarantined_files(
        self, files: Sequence[InboxFile], quarantined_keys: Collection[int]
    ) -> dict[str, str]:
        """Return the reason for each of `files` that is unreadable or has quarantined trips."""
        reasons = {}
        for file in files:
            status = self.get_status(file)
            if status and status.error:
                reasons[file.name] = status.error
            elif status and status.key in quarantined_keys:
                reasons[file.name] = status.anomaly or "it repeats trips that were set aside"
        return reasons
