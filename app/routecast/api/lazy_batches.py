"""Batches of rows that are computed on demand and can be iterated more than once."""

import io
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import count

import polars as pl


class LazyBatches:
    """Draws each batch from its source once, and replays it from disk after that.

    So memory stays flat. The spool file has no name, and vanishes with the process.
    """

    def __init__(self, source: Iterable[pl.DataFrame]) -> None:
        self._source = iter(source)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._spool_offsets = [0]
        self._error: BaseException | None = None

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for index in count():
            if index < len(self._spool_offsets) - 1:
                yield self._read_batch(index)
                continue
            batch = self._compute_batch()
            if batch is None:
                return
            yield batch

    def _read_batch(self, index: int) -> pl.DataFrame:
        start, end = self._spool_offsets[index : index + 2]
        self._spool.seek(start)
        return pl.read_ipc(self._spool.read(end - start))

    def _compute_batch(self) -> pl.DataFrame | None:
        """Return the source's next batch, or None at its end."""
        # A generator that has raised looks exhausted, which would pass for a complete table.
        if self._error is not None:
            raise self._error
        try:
            batch = next(self._source, None)
            if batch is not None:
                content = io.BytesIO()
                batch.write_ipc(content, compression="lz4")
                self._spool.seek(self._spool_offsets[-1])
                self._spool.write(content.getbuffer())
                self._spool_offsets.append(self._spool.tell())
        except BaseException as error:
            self._error = error
            raise
        return batch
