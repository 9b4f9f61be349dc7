"""Request validation and query handlers, shared by the service and the Python API."""
