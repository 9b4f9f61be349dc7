"""OSRM's HTTP API, as translations of routecast's queries. See docs/osrm.md."""
