import polars as pl
import pytest

import routecast
from irl_core.errors import InputError
from routecast.api.results import Table


@pytest.mark.parametrize("suffix", [".csv", ".geojson", ".parquet"])
def test_a_lazy_table_saves_the_same_rows_every_time(town, tmp_path, suffix):
    trips = routecast.simulate(town, 5)
    table = routecast.match(town, trips, lazy=True)
    path = tmp_path / f"routes{suffix}"
    table.save(path)
    first_content = path.read_bytes()
    table.save(path)
    assert path.read_bytes() == first_content
    assert table.to_polars().equals(routecast.match(town, trips).to_polars())
    assert table.summary["data"]["trips"]["read"] == 5


def test_a_failed_save_loses_no_batch(tmp_path):
    table = Table((pl.DataFrame({"value": [index]}) for index in range(3)), lazy=True)
    with pytest.raises(InputError, match="no geometry"):
        table.save(tmp_path / "rows.geojson")
    table.save(tmp_path / "rows.csv")
    assert pl.read_csv(tmp_path / "rows.csv")["value"].to_list() == [0, 1, 2]


def test_a_table_whose_source_failed_is_never_saved_in_part(tmp_path):
    def iterate_batches():
        yield pl.DataFrame({"value": [0]})
        raise InputError("the second batch is unreadable")

    table = Table(iterate_batches(), lazy=True)
    for _ in range(2):
        with pytest.raises(InputError, match="second batch"):
            table.save(tmp_path / "rows.csv")
    assert not list(tmp_path.iterdir())
