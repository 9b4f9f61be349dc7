"""The road network: map readers, the builder, features, geometry and export."""
