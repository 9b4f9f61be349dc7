"""Conversion of tables to trips: column roles, timestamps, coordinates and segmentation."""
