import mmap
import shutil
import zipfile

import numpy as np
import pytest

from irl_core.errors import InputError
from irl_core.models import cache
from irl_core.models.cache import load_model, prune_cache
from irl_core.models.schema import read_model, save_model
from irl_core.network.components import label_components


@pytest.fixture
def model_path(town_model, tmp_path):
    save_model(town_model, tmp_path / "v1.model")
    return tmp_path / "v1.model"


def get_factor_array(model):
    factors = model.route_choice.base_model.components[0].factors
    return max((field for field in factors if isinstance(field, np.ndarray)), key=len)


def is_memory_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", None), mmap.mmap)


def test_a_model_file_holds_no_derived_array(model_path, tmp_path):
    with np.load(model_path) as arrays:
        key_parts = {part for name in arrays for part in name.split("/")}
    assert key_parts.isdisjoint({"factors", "shortest_path_factors", "symbolic", "spatial_index"})
    load_model(model_path, tmp_path / "cache")
    [entry_path] = (tmp_path / "cache").glob("*.cache")
    assert entry_path.stat().st_size > 4 * model_path.stat().st_size


def test_a_cached_model_is_mapped_and_not_rebuilt(model_path, tmp_path, monkeypatch):
    expected = get_factor_array(read_model(model_path))
    assert is_memory_mapped(get_factor_array(load_model(model_path, tmp_path / "cache")))
    monkeypatch.delattr(cache, "read_model")
    np.testing.assert_array_equal(
        get_factor_array(load_model(model_path, tmp_path / "cache")), expected
    )


def test_the_derived_arrays_of_a_cached_model_equal_the_computed_ones(model_path, tmp_path):
    def list_derived_arrays(model):
        network = model.network
        graph_arrays = model.search_graph[:3]
        return [*graph_arrays, *network.midpoints, *network.predecessors, label_components(network)]

    arrays = list_derived_arrays(load_model(model_path, tmp_path / "cache"))
    assert all(map(is_memory_mapped, arrays))
    np.testing.assert_equal(arrays, list_derived_arrays(read_model(model_path)))


def test_a_known_ordering_is_reused_and_changes_no_result(
    town_model, model_path, tmp_path, monkeypatch
):
    expected = get_factor_array(read_model(model_path))
    monkeypatch.delattr("irl_core.models.schema.analyze_network")
    model = load_model(model_path, tmp_path / "cache", town_model.route_choice.symbolic)
    np.testing.assert_array_equal(get_factor_array(model), expected)


@pytest.mark.parametrize("fault", ["deleted", "corrupt", "unwritable"])
def test_a_faulty_cache_changes_no_result(model_path, tmp_path, fault):
    directory = tmp_path / "cache"
    expected = get_factor_array(load_model(model_path, directory)).copy()
    if fault == "corrupt":
        [entry_path] = directory.glob("*.cache")
        content = entry_path.read_bytes()
        entry_path.write_bytes(content.replace(expected.tobytes(), expected[::-1].tobytes()))
    else:
        shutil.rmtree(directory)
    if fault == "unwritable":
        directory.write_text("a file in place of the directory")
    np.testing.assert_array_equal(get_factor_array(load_model(model_path, directory)), expected)


def test_a_cache_entry_does_not_hide_a_corrupt_model(model_path, tmp_path):
    load_model(model_path, tmp_path / "cache")
    content = bytearray(model_path.read_bytes())
    with zipfile.ZipFile(model_path) as archive:
        entry = max(archive.infolist(), key=lambda entry: entry.compress_size)
    content[entry.header_offset + entry.compress_size // 2] ^= 1
    model_path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_model(model_path, tmp_path / "cache")


def test_pruning_keeps_only_the_named_models(model_path, tmp_path):
    other_path = shutil.copy(model_path, tmp_path / "v11.model")
    for path in (model_path, other_path):
        load_model(path, tmp_path / "cache")
    prune_cache(tmp_path / "cache", [model_path])
    [entry_path] = (tmp_path / "cache").glob("*.cache")
    assert entry_path.name.startswith("v1-")
