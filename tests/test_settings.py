from pathlib import Path

import pytest

from irl_core.errors import InputError
from routecast.settings import Settings


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "routecast.toml"


def test_keywords_are_converted_like_other_sources():
    settings = Settings.load(
        store=Path("models"), api_key="secret", trips=Path("a,b.csv"), reading={"gap_seconds": 9}
    )
    assert settings.store == "models"
    assert settings.api_key.get_secret_value() == "secret"
    assert settings.trips == ["a,b.csv"]
    assert settings.reading.gap_seconds == 9


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"apikey": "secret"}, "apikey: no such setting; did you mean `api_key`"),
        ({"apikey": None}, "apikey: no such setting"),
        ({"port": 70_000}, "port: .*65535"),
        ({"keep_versions": 0}, "keep_versions"),
        ({"method": "magic"}, "method: must be one of"),
        ({"reading": {"gap": 1}}, "reading.gap: no such setting"),
    ],
)
def test_invalid_keyword_is_named(config_path, keywords, reason):
    config_path.write_text("port = 1\n[reading]\ngap_seconds = 5")
    with pytest.raises(InputError, match=f"^the arguments: {reason}") as error_info:
        Settings.load(config_path, **keywords)
    assert "secret" not in str(error_info.value)


def test_error_names_the_environment_if_the_value_came_from_there(config_path, monkeypatch):
    config_path.write_text("port = 1")
    monkeypatch.setenv("ROUTECAST_PORT", "eighty")
    with pytest.raises(InputError, match=r"^the environment: port"):
        Settings.load(config_path)


def test_reading_options_are_merged_across_sources(config_path, monkeypatch):
    config_path.write_text("[reading]\ngap_seconds = 5\nstop_seconds = 5")
    monkeypatch.setenv("ROUTECAST_READING__STOP_SECONDS", "6")
    monkeypatch.setenv("ROUTECAST_TRIPS", "a.csv,b.csv")
    settings = Settings.load(config_path, reading={"stop_metres": 7})
    reading = settings.reading
    assert (reading.gap_seconds, reading.stop_seconds, reading.stop_metres) == (5, 6, 7)
    assert settings.trips == ["a.csv", "b.csv"]


def test_kubernetes_service_links_are_ignored(config_path, monkeypatch):
    variables = {
        "PORT": "tcp://10.0.0.1:8000",
        "PORT_8000_TCP": "tcp://10.0.0.1:8000",
        "PORT_8000_TCP_ADDR": "10.0.0.1",
        "PORT_8000_TCP_PORT": "8000",
        "PORT_8000_TCP_PROTO": "tcp",
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "8000",
        "SERVICE_PORT_HTTP": "8000",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"ROUTECAST_{name}", value)
    assert Settings.load() == Settings()
    config_path.write_text("port = 9000")
    assert Settings.load(config_path).port == 9000


@pytest.mark.parametrize(
    "query", ["place:Porto, Portugal", "bbox:1,2,3,4", "-8.7, 41.1, -8.5, 41.2"]
)
def test_map_query_is_not_a_path(config_path, query):
    config_path.write_text(f"map = '{query}'")
    assert Settings.load(config_path).map == query


def test_map_path_is_relative_to_the_file(config_path):
    config_path.write_text("map = 'city.osm'")
    assert Settings.load(config_path).map == str(config_path.parent / "city.osm")
