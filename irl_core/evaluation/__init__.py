"""Evaluation of a model on held-out trips, against baselines and other IRL methods."""
