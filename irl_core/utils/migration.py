"""Migration of stored models, networks and trips from every released format to the current one.

A migration rewrites a manifest. It reads no array and imports no model type, so it does not
change when the Python types do.
"""

from typing import Any

FORMAT_VERSION = 2
ARRAY_KEY = "$array"  # in a manifest, `{"$array": entry name}` stands for an array

_Content = dict[str, Any]

_FORMAT_1_KINDS = {"Model": "model", "Network": "network", "Demonstrations": "trips file"}


def get_kind(manifest: _Content) -> str:
    """Return the current name for the kind of file that `manifest` describes."""
    return str(_FORMAT_1_KINDS.get(manifest["kind"], manifest["kind"]))


def migrate_document(manifest: _Content) -> _Content:
    """Return the content of `manifest` in the current format.

    Raises:
        KeyError: The manifest lacks a key that its format requires.
    """
    content: _Content = manifest["content"]
    if manifest["format"] == FORMAT_VERSION:
        return content
    migrations = {
        "Model": _migrate_model,
        "Network": _migrate_network,
        "Demonstrations": _migrate_trips,
    }
    return migrations[manifest["kind"]](content)


def _reference_arrays(content: _Content, *unchanged_keys: str, **renamed_keys: str) -> _Content:
    """Return references to the arrays of a format 1 record, where an array is its entry's name.

    In `renamed_keys`, each keyword is a current key, and its value the key in format 1.
    """
    old_keys = {key: key for key in unchanged_keys} | renamed_keys
    return {key: {ARRAY_KEY: content[old_key]} for key, old_key in old_keys.items()}


def _migrate_network(network: _Content) -> _Content:
    segments = _reference_arrays(
        network["segments"],
        *("way", "from_node", "to_node", "length", "speed", "lanes", "road_class", "flags"),
        *("street", "signals", "stops", "barriers"),
        occurrence="repeat",
        reverse_segment="twin",
        node_degree="arms",
    )
    shapes = _reference_arrays(
        network["shapes"], "node", "lat", "lon", offsets="first", offset_m="along"
    )
    return {
        "segments": segments,
        "shapes": shapes,
        "turns": _reference_arrays(network["turns"], *network["turns"]),
        "projection": network["plane"],
        "street_names": network["street_names"],
        "summary": network["summary"],
        "custom_features": [
            feature | _reference_arrays(feature, "values") for feature in network["own_features"]
        ],
    }


def _migrate_trips(trips: _Content) -> _Content:
    arrays = _reference_arrays(
        trips,
        *("fingerprint", "driver", "departure", "duration"),
        end_observed="end_seen",
        gps_noise_m="noise",
        route_offsets="first_route",
        entry_seconds="entered",
    )
    routes = _reference_arrays(trips["routes"], "segment", "turn", offsets="first")
    return arrays | {"context": trips["context"], "routes": routes}


def _migrate_model(model: _Content) -> _Content:
    feature_names = [row["feature"] for row in model["record"]["weights"]]
    return {
        "network": _migrate_network(model["choice"]["network"]),
        "route_choice": _migrate_route_choice(model["choice"], feature_names),
        "destination_model": _migrate_destination_model(model["destinations"]),
        "detour_calibrator": _reference_arrays(
            model["detours"], "quantiles", log_length_m="log_metres"
        ),
        "travel_times": _reference_arrays(
            model["times"],
            segment_seconds="seconds",
            hourly_factors="by_hour",
            band_log_seconds="log_seconds",
            band_ratios="ratios",
        ),
        "segment_statistics": _reference_arrays(
            model["coverage"], trip_band="trips", preference_offset="liking"
        ),
        "gps_noise_m": model["noise"],
        "config": model["recipe"],
        "sources": model["sources"],
        "record": model["record"],
    }


def _migrate_route_choice(choice: _Content, feature_names: list[str]) -> _Content:
    def migrate_class(latent_class: _Content) -> _Content:
        return {
            "costs": _reference_arrays(latent_class["component"]["costs"], "segment", "turn"),
            # The weights are the leading entries. Readers ignore those beyond `feature_names`.
            "feature_weights": {ARRAY_KEY: latent_class["parameters"]},
            "parent": latent_class["parent"],
            "context_value": latent_class["fact"],
        }

    return {
        "time_zone": choice["time_zone"],
        "feature_names": feature_names,
        "classes": [migrate_class(latent_class) for latent_class in choice["classes"]],
        "outlier_classes": [migrate_class(latent_class) for latent_class in choice["wandering"]],
        "outlier_weight": choice["wandering_share"],
        "feature_only_weights": {ARRAY_KEY: choice["plain_weights"]},
        "offset_precision": choice["precision"],
        "converged": choice["converged"],
        "diagnostics": choice["notes"],
    }


def _migrate_destination_model(destinations: _Content) -> _Content:
    old_prior = destinations["prior"]
    prior = _reference_arrays(old_prior, narrow_density="sharp", wide_density="broad")
    prior["context_values"] = old_prior["values"]
    prior["cells"] = _reference_arrays(
        old_prior["cells"],
        *("west", "south", "x", "y", "zones"),
        size_m="size",
        road_length_m="road",
        representative_segments="spots",
        segment_cell="of_segment",
    )
    prior["cells"]["exit_count"] = 0
    for key in ("by_segment", "by_origin", "by_hour", "by_value", "by_driver"):
        prior[key] = _reference_arrays(old_prior[key], "key", "zone", trip_count="trips")
    mlp = _reference_arrays(
        destinations["corrector"],
        feature_mean="mean",
        feature_scale="spread",
        output_weights="outer",
        skip_weights="linear",
    )
    hidden_layer = _reference_arrays(destinations["corrector"], "bias", weights="inner")
    mlp |= {
        "hidden_layers": {"items": [hidden_layer]},
        "activation": "tanh",
        "output_bias": 0.0,
        "feature_min": -1e30,  # format 1 clips no feature
        "feature_max": 1e30,
    }
    identity_curve = {"progress": [0.0], "log_factors": [0.0]}
    return {
        "prior": prior,
        "mlp": mlp,
        "time_mlps": {"items": []},
        "radius_curve": identity_curve,
        "lower_time_curve": identity_curve,
        "upper_time_curve": identity_curve,
        "off_map_paces": [],
    }
