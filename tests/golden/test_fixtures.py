"""Replays the scenario, and compares the results with the fixtures that the release recorded."""

import lzma
from functools import partial

import pytest

from tests.support.servers import RedisServer

from .apps import REQUESTS
from .scenario import (
    LMDB_FIXTURE,
    get_app_name,
    list_route_names,
    load_fixture,
    read_store,
    write_store,
)
from .storage import LMDB_FILE_NAME, decode_lmdb, dump_redis, load_redis

SECTIONS = ["direct_calls", *map(get_app_name, REQUESTS)]


@pytest.fixture(scope="module")
async def redis_write():
    with RedisServer() as server:
        return await write_store(server.url, partial(dump_redis, server.url))


@pytest.fixture(scope="module")
async def redis_read():
    with RedisServer() as server:
        load_redis(server.url, load_fixture("redis"))
        return await read_store(server.url)


@pytest.fixture(scope="module")
def released_lmdb():
    return lzma.decompress(LMDB_FIXTURE.read_bytes())


@pytest.fixture(scope="module")
async def lmdb_read(tmp_path_factory, released_lmdb):
    directory = tmp_path_factory.mktemp("released")
    (directory / LMDB_FILE_NAME).write_bytes(released_lmdb)
    return await read_store(f"shared://{directory}")


@pytest.mark.parametrize("factory", REQUESTS, ids=get_app_name)
def test_routes_command_lists_released_rule_names(factory):
    assert list_route_names(factory) == load_fixture("routes")[get_app_name(factory)]


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.server
async def test_decisions_use_released_rule_names_and_keys(redis_write, section):
    results, _ = redis_write
    assert results[section] == load_fixture("write_decisions")[section]


@pytest.mark.server
async def test_redis_store_writes_released_keys_and_values(redis_write):
    _, dump = redis_write
    assert dump == load_fixture("redis")


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.server
async def test_redis_store_reads_released_dump(redis_read, section):
    assert redis_read[section] == load_fixture("read_decisions")[section]


async def test_shared_store_writes_released_records_and_entries(tmp_path, released_lmdb):
    def select_live_records(records):
        # A cleared record has the expiry time 0, and stays until eviction reaches it.
        return {key: integers for key, integers in records.items() if integers[0]}

    read_file = (tmp_path / LMDB_FILE_NAME).read_bytes
    results, file_content = await write_store(f"shared://{tmp_path}", read_file)
    reserved, records = decode_lmdb(file_content)
    expected_reserved, expected_records = decode_lmdb(released_lmdb)
    assert results == load_fixture("write_decisions")
    assert select_live_records(records) == select_live_records(expected_records)
    assert reserved.keys() == expected_reserved.keys()
    assert int(reserved["\0keys"]) == sum("\0" not in key for key in records)


@pytest.mark.parametrize("section", SECTIONS)
async def test_shared_store_reads_released_file(lmdb_read, section):
    assert lmdb_read[section] == load_fixture("read_decisions")[section]
