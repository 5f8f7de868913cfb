"""Counting and aggregation shared by the dashboard, Prometheus and OpenTelemetry."""
