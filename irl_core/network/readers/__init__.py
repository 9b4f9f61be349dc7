"""Readers for each kind of map source."""
