"""The failures that rlpack reports, each with a type of its own.

A fault in what the caller gave is also a `ValueError`, so code that catches those needs no import.
"""


class RlpackError(Exception):
    """The base of every failure that rlpack has a name for."""


class InputError(RlpackError, ValueError):
    """An argument has the wrong shape, type or value."""


class UnsupportedError(RlpackError, ValueError):
    """rlpack would get this model wrong, or this device lacks what was asked for."""


class VersionError(RlpackError, RuntimeError):
    """An installed library is a version or a build that rlpack has not been tested with."""


class CallOrderError(RlpackError, RuntimeError):
    """Calls came in an order that has no right result."""


class ModelFileError(RlpackError, ValueError):
    """A Hugging Face folder is missing, damaged, or at odds with its config."""


class SettingError(RlpackError, ValueError):
    """A run's setting is unknown, out of range, or at odds with another."""


class DataError(RlpackError, ValueError):
    """A data file cannot be read as its author meant it. The message names the place."""


class RewardError(RlpackError, ValueError):
    """A reward function raised, hung, or returned something that is not a finite number."""


class EpisodeError(RlpackError, RuntimeError):
    """An environment raised, hung, or returned the wrong kind of thing."""


class RunFolderError(RlpackError, ValueError):
    """An output folder is in use, belongs to another run, or was begun with other inputs."""


class CheckpointError(RlpackError, OSError):
    """A checkpoint is damaged or unsafe to load, or cannot be written."""


class DivergenceError(RlpackError, ArithmeticError):
    """Several steps in a row had a gradient that is not finite."""


class WorkerError(RlpackError, RuntimeError):
    """Code in a worker raised. Trying again would not help. The message holds its traceback."""


class WorkerLostError(RlpackError, RuntimeError):
    """A worker died or is stuck. Starting over from a checkpoint may help."""
