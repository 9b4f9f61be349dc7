"""Finite (tabular) MDPs as problems for `irl_core.methods`. See docs/methods.md."""
