"""The exception that a wrong call raises."""


class WorkbenchError(Exception):
    """A wrong call. The message gives the cause and the next step."""


class Cancelled(WorkbenchError):
    """The work was stopped on request."""
