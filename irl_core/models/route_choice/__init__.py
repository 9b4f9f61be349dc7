"""The recursive logit route choice model and its queries."""
