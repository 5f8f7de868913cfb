"""Tests that need real processes. Each one gets the `server` marker automatically."""
