"""External merge sort, for more rows than fit in memory."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, Self

import polars as pl

from irl_core.tables import limits

_PAGES_PER_RUN = 100
_MIN_PAGE_ROWS = 8


class ExternalSorter:
    """A stable sort by `keys`, with nulls last. Add frames, then iterate over the sorted blocks.

    Ties are broken by the column `row`, which numbers the rows on arrival unless they have it.

    Sorted runs are written to disk in pages. The merge loads the pages in the order of their first
    keys (forecasting), so all rows that precede the next page are in memory. The file is unnamed:
    traces are personal data, and the system removes it however the process ends.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [*keys, "row"]
        self._key_schema = pl.Schema()
        self._buffer: list[pl.DataFrame] = []
        self._buffered_row_count = 0
        self._row_count = 0
        self._file: IO[bytes] | None = None
        self._page_index: list[tuple[Any, ...]] = []  # first keys, byte offset, byte count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def add(self, rows: pl.DataFrame) -> None:
        """Add rows, and write a run to disk once `limits.SORT_ROWS` are buffered."""
        if rows.is_empty():
            return
        if "row" not in rows:
            rows = rows.with_columns(row=pl.int_range(pl.len()) + self._row_count)
        self._buffer.append(rows)
        self._buffered_row_count += len(rows)
        self._row_count += len(rows)
        if self._buffered_row_count >= limits.SORT_ROWS:
            self._write_run()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if self._file is not None:
            self._write_run()
            yield from self._merge_pages(self._file)
        elif self._buffer:
            yield self._sort_frames(self._buffer)

    def _merge_pages(self, file: IO[bytes]) -> Iterator[pl.DataFrame]:
        schema = self._key_schema | {"offset": pl.Int64(), "bytes": pl.Int64()}
        pages = self._sort_frames([pl.DataFrame(self._page_index, schema, orient="row")])
        loaded: list[pl.DataFrame] = []
        carried_row_count = 0
        new_row_count = 0
        for page_number, (offset, size) in enumerate(pages.select("offset", "bytes").iter_rows()):
            # Loading at least as many rows as were carried over amortises sorting those again.
            if new_row_count >= max(limits.SORT_ROWS // 2, carried_row_count, 1):
                rows = self._sort_frames(loaded)
                ready_row_count = self._count_rows_before(rows, pages[page_number])
                if ready_row_count:
                    yield rows[:ready_row_count]
                loaded = [rows[ready_row_count:]]
                carried_row_count = len(rows) - ready_row_count
                new_row_count = 0
            file.seek(offset)
            loaded.append(pl.read_ipc(file.read(size)))
            new_row_count += len(loaded[-1])
        yield self._sort_frames(loaded)

    def _count_rows_before(self, rows: pl.DataFrame, bound: pl.DataFrame) -> int:
        """Return how many of `rows` sort before the single row of `bound`."""
        keys = pl.concat([bound.select(self._keys), rows.select(self._keys)])
        order = keys.select(pl.arg_sort_by(self._keys, nulls_last=True)).to_series()
        return order.index_of(0) or 0

    def _sort_frames(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(frames, rechunk=True).sort(self._keys, nulls_last=True)

    def _write_run(self) -> None:
        if not self._buffer:
            return
        run = self._sort_frames(self._buffer)
        self._buffer = []
        self._buffered_row_count = 0
        self._key_schema = run.select(self._keys).schema
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        for page in run.iter_slices(max(limits.SORT_ROWS // _PAGES_PER_RUN, _MIN_PAGE_ROWS)):
            data = page.write_ipc(None, compression="lz4").getvalue()
            first_keys = [page[key][0] for key in self._keys]
            offset = self._file.seek(0, os.SEEK_END)
            self._page_index.append((*first_keys, offset, len(data)))
            self._file.write(data)
