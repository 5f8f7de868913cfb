"""Golden tests: the current code must write and read what release 12ba1a4 stored.

If one of them has to change, the stored format needs a new version and a tested migration.
"""
