"""Describes an app's limits without sending it a request: routes, OpenAPI, and client keys."""
