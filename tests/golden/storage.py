"""Reads and loads the raw contents of the stores, without any code from the package."""

import struct
from pathlib import Path
from tempfile import TemporaryDirectory

import lmdb
from redis import Redis

LMDB_FILE_NAME = "counts-v1.lmdb"


def dump_redis(url):
    """Return the fields of each hash by key, except for cleared records, which expire in 1 ms."""
    with Redis.from_url(url, decode_responses=True) as client:
        names = client.keys()
        pipeline = client.pipeline()
        for name in names:
            pipeline.hgetall(name)
        hashes = zip(names, pipeline.execute(), strict=True)
        return {name: fields for name, fields in hashes if fields not in ({}, {"s": "[0]"})}


def load_redis(url, dump):
    """Replace the contents of the database at `url` with `dump`."""
    with Redis.from_url(url) as client:
        pipeline = client.pipeline().flushdb()
        for name, fields in dump.items():
            pipeline.hset(name, mapping=fields)
        pipeline.execute()


def decode_lmdb(file_content):
    """Return the reserved keys with their bytes, and all other keys with their integers.

    A record is (expiry time, eviction rank, *state). An entry's key is its record's key, a NUL
    and its index. Both hold little-endian 64-bit integers.
    """
    with TemporaryDirectory() as directory:
        path = Path(directory, LMDB_FILE_NAME)
        path.write_bytes(file_content)
        with lmdb.open(str(path), subdir=False) as environment, environment.begin() as transaction:
            items = {key.decode(): value for key, value in transaction.cursor()}
    reserved = {key: value for key, value in items.items() if key.startswith("\0")}
    records = {
        key: struct.unpack(f"<{len(value) // 8}q", value)
        for key, value in items.items()
        if key not in reserved
    }
    return reserved, records
