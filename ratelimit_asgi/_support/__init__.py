"""General utilities that know nothing about rate limiting."""
