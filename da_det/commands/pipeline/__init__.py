"""The steps that `adapt`, `sweep` and `compare` are composed of."""
