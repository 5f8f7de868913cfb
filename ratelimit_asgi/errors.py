"""The errors that every layer may raise."""


class ConfigError(ValueError):
    """A limit, rule or option is invalid. The message names the value and the fix."""


class StoreError(Exception):
    """A store failed to respond. The limiter treats this error, and no other, as an outage."""


class StoreAccessError(StoreError):
    """The store rejected the credentials or a permission is missing, so retrying will not help."""


class CheckExecutionError(StoreError):
    """The store is available, but failed to execute one check."""
