"""Admits or refuses checks, with no knowledge of HTTP. Upper layers use it through `Engine`."""
