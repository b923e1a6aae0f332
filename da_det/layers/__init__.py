"""Modules and functions on tensors, which depend on neither detectors nor configs."""
