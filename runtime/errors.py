"""The errors that users see. Each holds only its message, so it survives a process boundary."""


class AntiphonError(Exception):
    """A failure whose message names the cause and, where there is one, the way out."""


class SettingsError(AntiphonError, ValueError):
    """The recipe is invalid, or cannot run on this cluster."""


class DataError(AntiphonError, ValueError):
    """A data file or one of its rows cannot be used."""


class ModelError(AntiphonError, ValueError):
    """A model folder is missing, unsupported or does not match its config."""


class TrajectoryError(AntiphonError, ValueError):
    """An engine or a stored file gave a malformed sample."""


class RunFolderError(AntiphonError):
    """The run's `output` cannot be opened or resumed."""


class EngineError(AntiphonError):
    """An engine failed, or missed its deadline."""


class NoWeightsError(EngineError):
    """A replica holds no verified weights, and needs a refit before it can generate."""


class BusyError(AntiphonError):
    """A replica's queue is full. The same call may be sent again."""


class RewardError(AntiphonError):
    """A reward cannot be loaded, or keeps failing."""


class RefitError(AntiphonError):
    """New weights did not provably reach every replica."""


class ReplicaLostError(RefitError):
    """A replica died during a refit. Its replacement needs the refit from the start."""


class ProcessLostError(AntiphonError):
    """The trainer or an actor died. The run can start again from its last checkpoint."""


class TrainingError(AntiphonError):
    """An update would be wrong, so it was not applied."""


class Terminated(KeyboardInterrupt):
    """SIGTERM. Unlike Ctrl-C, it leaves the trainer time for a checkpoint."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
