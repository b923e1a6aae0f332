"""From the arguments of a command to a `TrainingPlan`. Nothing here trains a model."""
