"""Errors that a user can act on. Each message gives the actual value, the expected value and the remedy."""


class GlionodeError(Exception):
    """The base class of the errors that are shown as one message, without a traceback."""


class TryAgainError(GlionodeError):
    """A transient failure: the same operation may succeed when it is retried."""


class UnusableInputError(GlionodeError):
    """The images or files cannot give a trustworthy result. A node holds the exam."""


class SetupError(GlionodeError):
    """A setting, port or model requires action by an administrator."""


class NotFoundError(UnusableInputError):
    """The requested patient, exam or file does not exist."""


class ConflictError(UnusableInputError):
    """The operation is not allowed in the current state."""
