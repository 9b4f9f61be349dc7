"""Interpretation of OpenStreetMap tags for cars."""
