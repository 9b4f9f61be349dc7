"""Ways to learn turn costs from routes."""
