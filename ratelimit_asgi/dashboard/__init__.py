"""A live page for operators: `app.mount("/dashboard", Dashboard(limiter, authorize=...))`."""

from .app import Dashboard

__all__ = ["Dashboard"]
