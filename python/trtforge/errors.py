"""What trtforge raises."""

from typing import Any


class Error(Exception):
    """The base of trtforge's exceptions. `report` has the details as plain data, if any."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report


class FileError(Error):
    """A model, an engine or a tensor file cannot be read or written."""


class OptionError(Error, ValueError):
    """An argument does not fit the model, or another argument."""


class InputError(Error, ValueError):
    """Tensors do not fit the model's inputs."""


class ConversionError(Error):
    """The model is invalid, or some of it does not convert. The report lists the refused nodes."""


class AccuracyError(Error):
    """Quantization cannot keep the error within its budget."""


class RefitError(Error):
    """Other weights do not fit the model or its engine. The old ones stay."""


class TensorRTError(Error):
    """TensorRT failed or crashed while building, loading or running an engine."""


class UnavailableError(Error):
    """A library or a GPU is missing."""


class VerificationError(Error):
    """The model could not be shown to be right."""


class MismatchError(VerificationError):
    """An output differs from the reference's. The report is the verdict."""


class RegressionError(Error):
    """A benchmark is worse than its baseline. The report has the new results."""


class Decline(Error):
    """A converter raises this to leave a node to the next converter."""
