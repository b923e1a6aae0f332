"""Faster drop-in replacements for Detectron2's modules, equal to them within rounding."""
