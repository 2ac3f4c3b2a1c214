"""Progress reporting for long-running functions."""


class Observer:
    """Receives a function's messages and progress. Each method does nothing until overridden."""

    def facts(self, facts: dict[str, str]) -> None:
        """Receive a summary of the job that is starting, as labels and values."""

    def note(self, text: str) -> None:
        """Receive a warning or another message for the user."""

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        """Called when `task` starts, and after each of its `total` units of work."""


NULL_OBSERVER = Observer()
