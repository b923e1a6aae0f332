"""The survey: an estimate of how each target domain differs from the source."""
