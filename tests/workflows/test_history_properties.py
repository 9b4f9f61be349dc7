"""Random sequences of operations, checked against a plain model of which trips are live."""

import random
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import routecast
from irl_core.errors import InputError
from tests.support.deployment import build_trips, summarize_trips


class HistoryMachine:
    """Applies each operation to a deployment and to the model. A trip is its id and its day."""

    def __init__(self, deployment, seed):
        self.deployment = deployment
        self.rng = random.Random(seed)
        self.files = {}  # by name: the day, and the trips in the file
        self.live_trips = {}
        self.erased_drivers = set()
        self.issued_versions = []
        self.day_count = 0
        self.correction_count = 0

    def deliver(self, name=None):
        day = self.day_count
        self.day_count += 1
        trips = [
            replace(trip, driver=f"cab-{self.rng.randrange(12)}") for trip in build_trips(day, 5)
        ]
        self._write_file(name or f"{day}.csv", day, trips)

    def overwrite(self):
        self.deliver(self._choose_file())

    def correct(self):
        name = self._choose_file()
        day, trips = self.files[name]
        index = self.rng.choice(range(len(trips)))
        trip = trips[index]
        if trip.driver in self.erased_drivers:
            return
        self.correction_count += 1
        changes = self.rng.choice(
            [
                {"seed": 1_000_000 + self.correction_count},
                {"departure_s": trip.departure_s + 3600},
                {"driver": f"van-{self.correction_count}"},
            ]
        )
        self._write_file(name, day, [*trips[:index], replace(trip, **changes), *trips[index + 1 :]])

    def truncate(self):
        """A run sees the file half written, and the next one sees it whole."""
        name = self._choose_file()
        day, trips = self.files[name]
        if all((day, trip.trip_id) in self.live_trips for trip in trips):
            self.deployment.deliver(name, [*trips[:2], replace(trips[2], fix_limit=7)])
            self._retrain()
            self.check_invariants()
            self._write_file(name, day, trips)

    def rename(self):
        name = self._choose_file()
        day, trips = self.files.pop(name)
        self.deployment.delete(name)
        self.files[f"moved-{name}"] = day, trips
        self.deployment.deliver(f"moved-{name}", trips)
        self._retrain()

    def delete(self):
        if len(self.files) > 1:
            name = self._choose_file()
            del self.files[name]
            self.deployment.delete(name)
            self._retrain()

    def withdraw(self):
        days = sorted({day for day, _ in self.live_trips})
        if len(days) > 1:
            day = self.rng.choice(days)
            trips = [self.live_trips.pop(key) for key in list(self.live_trips) if key[0] == day]
            date = datetime.fromtimestamp(trips[0].departure_s, UTC).date()
            summary = routecast.remove_trips(self.deployment.store, from_day=date, to_day=date)
            assert summary["removed_trips"] == len(trips)
            self._record_version(summary)

    def erase(self):
        drivers = sorted({trip.driver for trip in self.live_trips.values()})
        if len(drivers) > 1:
            driver = self.rng.choice(drivers)
            self.erased_drivers.add(driver)
            keys = [key for key, trip in self.live_trips.items() if trip.driver == driver]
            for key in keys:
                del self.live_trips[key]
            summary = routecast.erase(self.deployment.store, driver)
            assert summary["erased_trips"] == len(keys)
            assert self.deployment.store.versions() == [summary["version"]]
            self._record_version(summary)

    def roll_back(self):
        with suppress(InputError):  # there is no older version
            self.deployment.store.roll_back()

    def change_settings(self):
        """This makes the job read every file again."""
        self.deployment.configure_tiny(
            f"window_days = {self.rng.randrange(400, 9999)}", "keep_versions = 2"
        )
        self._retrain()

    def check_invariants(self):
        assert self.deployment.list_stored_trips() == summarize_trips(self.live_trips.values())

    def _choose_file(self):
        return self.rng.choice(sorted(self.files))

    def _write_file(self, name, day, trips):
        self.files[name] = day, trips
        self.deployment.deliver(name, trips)
        for trip in trips:
            if trip.driver not in self.erased_drivers:
                self.live_trips[day, trip.trip_id] = trip
        self._retrain()

    def _retrain(self):
        record = self.deployment.retrain()
        # After a rollback, the live model may have more than twice the trips that are left.
        assert record["outcome"] in ("published", "nothing new") or "half" in record["reason"]
        self._record_version(record)

    def _record_version(self, summary):
        if "version" in summary:
            self.issued_versions.append(summary["version"])
            assert summary["version"] == f"v{len(self.issued_versions)}"
            assert self.deployment.count_trained_trips() == len(self.live_trips)


@pytest.mark.parametrize("seed", range(2))
def test_the_store_holds_exactly_the_trips_that_the_model_says(any_deployment, seed, full):
    machine = HistoryMachine(any_deployment, seed)
    operations = [
        machine.deliver,
        machine.overwrite,
        machine.correct,
        machine.truncate,
        machine.rename,
        machine.delete,
        machine.withdraw,
        machine.erase,
        machine.roll_back,
        machine.change_settings,
    ] * (15 if full else 2)
    machine.rng.shuffle(operations)
    for operation in [machine.deliver, machine.deliver, *operations]:
        operation()
        machine.check_invariants()
