"""Inference over many images, box matching, average precision and the H-divergence."""
