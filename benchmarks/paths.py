"""The locations of the maps, trips and scorer, in `../shared` beside the checkout."""

from pathlib import Path

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
SCORER_SCRIPT = SHARED_DIRECTORY / "bin" / "score.py"

MAP_DIRECTORY = SHARED_DIRECTORY / "data" / "maps"
PORTO_MAP = MAP_DIRECTORY / "porto.osm.pbf"
NEW_YORK_MAP = MAP_DIRECTORY / "new-york-dimacs.osm.pbf"

DATA_DIRECTORY = SHARED_DIRECTORY / "data"
PORTO_DIRECTORY = DATA_DIRECTORY / "porto"
PORTO_TRAINING_TRIPS = PORTO_DIRECTORY / "train.csv.gz"
PORTO_TEST_TRIPS = PORTO_DIRECTORY / "test.csv.gz"
PORTO_CASES = PORTO_DIRECTORY / "test-cases.jsonl.gz"
