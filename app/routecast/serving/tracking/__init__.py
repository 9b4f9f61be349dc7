"""The parts of `/v1/track`, whose handler is `queries.track`."""
