"""Input limits and chunk sizes. docs/file-types.md lists the limits."""

from irl_core.errors import TooBigError

MAX_FILE_BYTES = 2**40
MAX_EXPANSION = 200  # decompressed size over compressed size
EXPANSION_EXEMPT_BYTES = 32 * 2**20  # small files may compress better than MAX_EXPANSION
MAX_WORKBOOK_BYTES = 2**30  # decompressed; a sheet is loaded whole
MAX_ROW_BYTES = 32 * 2**20
MAX_COLUMNS = 2_000
MAX_FIXES = 1_000_000  # per trip: eleven days at 1 Hz
MAX_ATTRIBUTE_ROWS = 5_000_000
MAX_DEPTH = 100  # of JSON and XML
MAX_HEADER_LINE = 100  # the lines above the header are titles

SAMPLE_ROWS = 1_000  # the rows from which the types of a file's values are inferred
CHUNK_BYTES = 4 * 2**20
CHUNK_ROWS = 50_000
SORT_ROWS = 200_000  # more rows than this are sorted on disk
BATCH_FIXES = 200_000


def check_file_size(name: str, size: int, compressed_size: int) -> None:
    """Raise `TooBigError` if `size` bytes, decoded from `compressed_size`, are too many."""
    if size > MAX_FILE_BYTES:
        raise TooBigError(f"{name}: over {MAX_FILE_BYTES >> 30} GiB; split it")
    if size > max(EXPANSION_EXEMPT_BYTES, MAX_EXPANSION * compressed_size):
        raise TooBigError(f"{name}: expands over {MAX_EXPANSION} times, which real trips don't")


def check_row_size(location: str, size: int) -> None:
    """Raise `TooBigError` if a row of `size` bytes is over `MAX_ROW_BYTES`."""
    if size > MAX_ROW_BYTES:
        raise TooBigError(f"{location}: one row or record is over {MAX_ROW_BYTES >> 20} MiB")


def check_column_count(location: str, column_count: int) -> None:
    """Raise `TooBigError` if `column_count` is over `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise TooBigError(f"{location}: over {MAX_COLUMNS:,} columns or keys")


def check_fix_count(location: str, fix_count: int) -> None:
    """Raise `TooBigError` if a trip's `fix_count` is over `MAX_FIXES`."""
    if fix_count > MAX_FIXES:
        raise TooBigError(
            f"{location}: a trip has over {MAX_FIXES:,} fixes; "
            'if it is many trips, name their ids with `columns={"trip": "NAME"}`'
        )


def build_depth_error(location: str) -> TooBigError:
    """Return the error for nesting past `MAX_DEPTH`."""
    return TooBigError(f"{location}: nested over {MAX_DEPTH} levels deep")
