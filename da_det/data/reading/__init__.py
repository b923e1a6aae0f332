"""Types and utilities that the readers of all annotation formats share."""
