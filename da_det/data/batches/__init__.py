"""From records to batches: mapping, augmentation and loading."""
