"""Apps that the integration tests serve from separate processes."""
