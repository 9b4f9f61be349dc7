"""The stored form of a network. The spatial index is derived, so it is rebuilt on loading."""

from pathlib import Path

from irl_core.network.network import CustomFeature, Network, Segments, Shapes, Turns
from irl_core.network.projection import LocalProjection
from irl_core.network.spatial_index import build_spatial_index
from irl_core.utils.archive import Document, read_archive, write_archive
from irl_core.utils.schema import Schema

_KIND = "network"
_SEGMENTS = Schema(
    Segments,
    way="way",
    from_node="from_node",
    to_node="to_node",
    occurrence="occurrence",
    reverse_segment="reverse_segment",
    length="length",
    speed="speed",
    lanes="lanes",
    road_class="road_class",
    flags="flags",
    street="street",
    signals="signals",
    stops="stops",
    barriers="barriers",
    node_degree="node_degree",
)
_SHAPES = Schema(Shapes, offsets="offsets", node="node", lat="lat", lon="lon", offset_m="offset_m")
_TURNS = Schema(
    Turns,
    first_out="first_out",
    tail="tail",
    head="head",
    angle="angle",
    state_segment="state_segment",
)
_PROJECTION = Schema(LocalProjection, lat="lat", lon="lon")
_CUSTOM_FEATURE = Schema(
    CustomFeature, name="name", unit="unit", on_turns="on_turns", values="values"
)


def save_network(network: Network, path: Path) -> None:
    """Write `network` atomically. Raises InputError if `path` can't be written."""
    write_archive(path, _KIND, encode_network(network))


def read_network(path: Path) -> Network:
    """Read a network of any released format. Raises InputError if the file is not one."""
    return read_archive(path, _KIND, decode_network)


def encode_network(network: Network) -> Document:
    """Return `network` as a document, without derived arrays."""
    return {
        "segments": _SEGMENTS.encode(network.segments),
        "shapes": _SHAPES.encode(network.shapes),
        "turns": _TURNS.encode(network.turns),
        "projection": _PROJECTION.encode(network.projection),
        "street_names": network.street_names,
        "summary": network.summary,
        "custom_features": [_CUSTOM_FEATURE.encode(feature) for feature in network.custom_features],
    }


def decode_network(document: Document) -> Network:
    """The inverse of `encode_network`."""
    segments = _SEGMENTS.decode(document["segments"])
    shapes = _SHAPES.decode(document["shapes"])
    projection = _PROJECTION.decode(document["projection"])
    x, y = projection.project(shapes.lat, shapes.lon)
    return Network(
        segments=segments,
        shapes=shapes,
        turns=_TURNS.decode(document["turns"]),
        projection=projection,
        spatial_index=build_spatial_index(
            shapes.offsets, x, y, shapes.offset_m, segments.reverse_segment
        ),
        street_names=document["street_names"],
        summary=document["summary"],
        custom_features=tuple(map(_CUSTOM_FEATURE.decode, document["custom_features"])),
    )
