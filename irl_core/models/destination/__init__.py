"""The destination model for a partial trip."""
