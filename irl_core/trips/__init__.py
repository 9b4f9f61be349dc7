"""Data types for GPS traces, routes, trip context and demonstrations."""
