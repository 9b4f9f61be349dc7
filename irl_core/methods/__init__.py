"""Inverse reinforcement learning methods, each written once against `irl_core.problem.Problem`.

See docs/methods.md.
"""

from irl_core.methods.registry import method

__all__ = ["method"]
