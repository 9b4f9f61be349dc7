"""Gradient-based minimisers: L-BFGS for losses with a feasible set, Adam, and a preconditioner."""
