"""An in-process stand-in for a cluster, and the comparison of the models that two runs train."""

import tempfile
import threading
from pathlib import Path

import numpy as np

from irl_core.models.schema import save_model
from irl_core.utils.executor import LocalExecutor


class ShardingExecutor(LocalExecutor):
    """Claims to have `worker_count` workers, and records what is fetched from outside a task."""

    def __init__(self, worker_count, before_tasks=lambda: None):
        self._worker_count = worker_count
        self._before_tasks = before_tasks
        self._state = threading.local()
        self.fetched_values = []

    def get_worker_count(self):
        self._before_tasks()
        return self._worker_count

    def submit_task(self, function, arguments, worker_index):
        self._state.is_in_task = True
        try:
            return super().submit_task(function, arguments, worker_index)
        finally:
            self._state.is_in_task = False

    def fetch_value(self, reference):
        if not getattr(self._state, "is_in_task", False):
            self.fetched_values.append(reference)
        return reference


def assert_models_equal(model, expected):
    """Compare every stored array, and the parts of the record that training determines."""
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "actual"), Path(directory, "expected")
        save_model(model, paths[0])
        save_model(expected, paths[1])
        with np.load(paths[0]) as arrays, np.load(paths[1]) as expected_arrays:
            assert arrays.files == expected_arrays.files
            for name in expected_arrays.files[1:]:
                np.testing.assert_array_equal(arrays[name], expected_arrays[name], name)
    for key in ("held_out", "privacy", "map_errors", "weights", "classes"):
        assert model.record[key] == expected.record[key]
