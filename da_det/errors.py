"""The exceptions that end a command with a message. Any other exception is a bug."""


class SetupError(ValueError):
    """The inputs or settings are unusable. The message gives the cause and the remedy."""


class TrainingDivergedError(SetupError, FloatingPointError):
    """A loss or a gradient is not finite. The optimizer has not applied it.

    It is also a `FloatingPointError`, which Detectron2's own trainers raise in this case.
    """


class OutOfMemoryError(SetupError):
    """A training step ran out of memory. The message names the settings to lower."""


class TrainingInterrupted(SystemExit):
    """A signal ended training, after a checkpoint was saved. `code` is 128 plus its number."""


# Public aliases.
Diverged = TrainingDivergedError
Stopped = TrainingInterrupted
