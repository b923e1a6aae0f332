"""A model as users name it: its config, class names, checkpoints and predictor."""
