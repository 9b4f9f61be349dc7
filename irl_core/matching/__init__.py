"""Map matching with a hidden Markov model (HMM) on the turn graph. See docs/matching.md."""
