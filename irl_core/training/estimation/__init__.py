"""Maximum-likelihood estimation of recursive logit. See docs/research.md."""
