"""Live tracking: vehicles whose state is held by the caller, as a token, between updates."""
