"""Answers from learned costs: likelihoods, routes, flows and destinations."""
