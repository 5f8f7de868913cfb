"""Clients, app builders, servers and markers that the tests share."""
