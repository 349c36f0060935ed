"""Errors for the user to read. A bad candidate is not one of these: it is a Verdict."""


class KernelwrightError(Exception):
    """A failure with a cause and a remedy, shown without a traceback."""

    exit_code = 2

    def __init__(self, cause: str, remedy: str = "", *, short_of_memory: bool = False) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy
        self.short_of_memory = short_of_memory
        """It may not recur once more memory is free."""

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}" if self.remedy else self.cause


class UsageError(KernelwrightError):
    """A bad option, path or machine set-up."""


class TaskError(KernelwrightError):
    """The task cannot be loaded or run."""


class JudgeError(KernelwrightError):
    """The work could not be done, through no fault of the task or the candidate."""

    exit_code = 3
