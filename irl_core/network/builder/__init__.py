"""Construction of segments, turns and restriction states from OSM data."""
