"""The HTTP service. See docs/http.md for its interface, and docs/service.md for its operation."""
