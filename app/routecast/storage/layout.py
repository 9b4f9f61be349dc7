"""The names of the files and directories in a store. docs/operations.md describes each."""

LIVE_POINTER = "live.json"
VERSION_COUNTER = "versions.json"
TRIP_INDEX = "trips.json"
FILE_MANIFEST = "files.json"
DENYLIST = "erased.json"
DRIFT_HISTORY = "drift.json"
CLOSURES = "closures.csv"

TRIPS_DIRECTORY = "trips"
TRAINING_SETS_DIRECTORY = "training-sets"
RUNS_DIRECTORY = "runs"
CACHE_DIRECTORY = ".cache"
