"""The exception type for errors that are reported to the user."""


class UltraStyleError(Exception):
    """Invalid input or a failed run. The message names the parameter, its value and the remedy."""
