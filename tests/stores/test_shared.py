"""The shared store's LMDB file, used by several processes."""

import gc
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ratelimit_asgi import Limiter
from ratelimit_asgi.stores import SharedStore

PRELUDE = """
import asyncio, os, sys, time
from ratelimit_asgi import FixedWindow, Limiter
limiter = Limiter("shared://" + sys.argv[1])
def send_hit(limit):
    decision = asyncio.run(limiter.hit(limit, key="a", name="test"))
    assert not decision.degraded
    return decision
"""


def start_python(code, directory):
    """Start a process that runs `code` with a limiter on the shared store in `directory`."""
    command = [sys.executable, "-W", "error", "-c", PRELUDE + code, directory]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_processes_on_one_directory_admit_exactly_the_limit(tmp_path):
    code = "print(sum(send_hit('1000/hour').allowed for _ in range(600)))"
    with ExitStack() as stack:
        processes = [stack.enter_context(start_python(code, tmp_path / "new")) for _ in range(3)]
        assert sum(int(process.stdout.read()) for process in processes) == 1000


def test_forked_child_shares_counters_with_parent(tmp_path):
    code = """
send_hit("9/hour")
if os.fork() == 0:
    send_hit("9/hour")
    sys.exit()
os.wait()
print(send_hit("9/hour").remaining)
"""
    with start_python(code, tmp_path) as process:
        assert process.stdout.read() == "6\n"


async def test_process_killed_during_check_leaves_no_lock_or_charge(tmp_path):
    limiter = Limiter(f"shared://{tmp_path}")
    await limiter.hit("9/hour", key="a", name="test")
    code = """
class BlockingWindow(FixedWindow):
    def take(self, *arguments):
        print("in transaction", flush=True)
        time.sleep(60)
send_hit(["9/hour", BlockingWindow("9/day")])
"""
    with start_python(code, tmp_path) as process:
        assert process.stdout.readline() == "in transaction\n"
        process.kill()
    decision = await limiter.hit("9/hour", key="a", name="test")
    assert (decision.remaining, decision.degraded) == (7, False)


async def test_two_stores_in_one_process_share_directory(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    first, second = Limiter(SharedStore(tmp_path)), Limiter(SharedStore(tmp_path / "link"))
    assert (await first.hit("1/hour", key="a")).allowed
    assert not (await second.hit("1/hour", key="a")).allowed


async def test_file_closes_with_last_store(tmp_path):
    for _ in range(2):
        assert (await Limiter(SharedStore(tmp_path / "counts")).hit("1/hour", key="a")).allowed
        gc.collect()
        shutil.rmtree(tmp_path / "counts")


async def test_files_are_private_to_owner(tmp_path):
    await Limiter(SharedStore(tmp_path / "counts")).hit("1/hour", key="a")
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


async def test_longest_key_fits_lmdb_key_limit(tmp_path):
    limiter = Limiter(SharedStore(tmp_path))
    key = (("é" * 5000,) * 50,) * 50
    decisions = [await limiter.hit("3/hour", key=key, name="n" * 100) for _ in range(4)]
    assert [decision.allowed for decision in decisions] == [True, True, True, False]
    assert not any(decision.degraded for decision in decisions)


@pytest.mark.parametrize("fault", ["not a directory", "corrupt file"])
async def test_unusable_directory_causes_outage(tmp_path, caplog, fault):
    directory = tmp_path / "counts"
    if fault == "corrupt file":
        directory.mkdir()
        (directory / "counts-v1.lmdb").write_bytes(b"x" * 4 * os.sysconf("SC_PAGESIZE"))
    else:
        directory.touch()
    limiter = Limiter(SharedStore(directory))
    decisions = [await limiter.hit("1/hour", key="a") for _ in range(2)]
    assert [decision.allowed for decision in decisions] == [True, False]
    assert all(decision.degraded for decision in decisions)
    assert f"Cannot use the shared store in {directory}" in caplog.text


# `fill_store` returns the number of keys stored before an outage, or `None` if there was none.
FILL_SCRIPT = """
async def fill_store(name, key_count):
    for number in range(key_count):
        if (await limiter.hit("5/hour", key=(name, number))).degraded:
            return number
        await limiter.hit("1000000/hour", key="a", name="test")
"""


async def test_concurrent_file_growth_loses_no_charges(tmp_path):
    limiter = Limiter(store := SharedStore(tmp_path))
    await limiter.hit("1000000/hour", key="a", name="test")
    with ExitStack() as stack:
        code = FILL_SCRIPT + "print(asyncio.run(fill_store(os.getpid(), 15_000)))"
        children = [stack.enter_context(start_python(code, tmp_path)) for _ in range(3)]
        assert [child.stdout.read() for child in children] == ["None\n"] * 3
    assert (await limiter.peek("1000000/hour", key="a", name="test")).remaining == 954_999
    assert len(store) == 45_001
    # On a full disk, writing to a mapped page that is not preallocated kills the process.
    status = (tmp_path / "counts-v1.lmdb").stat()
    assert 4 * 2**20 < status.st_size <= status.st_blocks * 512


def test_file_size_limit_causes_outage_and_keeps_records(tmp_path):
    code = f"""{FILL_SCRIPT}
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
print(asyncio.run(fill_store("full", 100_000)))
"""
    with start_python(code, tmp_path) as child:
        key_count = int(child.stdout.read())
    assert (child.returncode, len(SharedStore(tmp_path))) == (0, key_count + 1)
