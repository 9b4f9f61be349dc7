"""Route accuracy metrics, baselines and bootstrap intervals."""
