"""The initial time of the `clock` fixture."""

START_TIME = 1_800_057_600
"""A UTC midnight in Unix seconds, and therefore a boundary of every common window length."""
