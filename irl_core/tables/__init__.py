"""Readers that turn any tabular source into chunks of named columns."""
