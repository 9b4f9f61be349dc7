"""The store of model versions and matched trips, local or remote."""
