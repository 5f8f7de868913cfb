"""Run a real Redis Cluster, or a primary with a replica and Sentinels."""

import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from redis import Redis

from tests.support.polling import wait_until
from tests.support.servers import ROOT, RedisServer, find_free_port

_SLOT_COUNT = 16384
_FAST_SYNC_FLAGS = "--repl-diskless-sync-delay", 0


def start_redis(stack, *flags, password=None, **options):
    """Return a running `RedisServer` with an `admin` client. The `ExitStack` closes both."""
    server = stack.enter_context(RedisServer(*flags, **options))
    client = Redis(port=server.port, password=password, decode_responses=True, protocol=2)
    server.admin = stack.enter_context(client)
    return server


def read_documented_acl():
    """Return the arguments of the `ACL SETUSER` command in docs/deployment.md."""
    [command] = re.findall(r"^ACL SETUSER .*", (ROOT / "docs/deployment.md").read_text(), re.M)
    return command.split()


def run_cluster_command(node, *arguments):
    """Run a `CLUSTER` subcommand on `node`, and return the reply."""
    return node.admin.execute_command("cluster", *arguments)


@contextmanager
def run_cluster(*flags, with_replica=False, binary="redis-server"):
    """Yield the `nodes` and `url` of three primaries. `with_replica` replicates the first."""
    flags += "--cluster-enabled", "yes", "--cluster-node-timeout", 1000 if with_replica else 15000
    with ExitStack() as stack:
        nodes = []
        for index in range(3 + with_replica):
            bus_port = find_free_port()
            node_flags = *flags, *_FAST_SYNC_FLAGS, "--cluster-port", bus_port
            node = start_redis(stack, *node_flags, binary=binary)
            node.id = run_cluster_command(node, "myid")
            run_cluster_command(node, "set-config-epoch", index + 1)
            if index < 3:
                slot_range = index * _SLOT_COUNT // 3, (index + 1) * _SLOT_COUNT // 3 - 1
                run_cluster_command(node, "addslotsrange", *slot_range)
            for other_node in nodes:
                run_cluster_command(other_node, "meet", "127.0.0.1", node.port, bus_port)
            nodes.append(node)
        wait_until(lambda: all("state:ok" in run_cluster_command(node, "info") for node in nodes))
        if with_replica:
            run_cluster_command(nodes[3], "replicate", nodes[0].id)
            wait_until(lambda: nodes[3].admin.info().get("master_link_status") == "up")
            wait_until(lambda: all("slave" in run_cluster_command(node, "nodes") for node in nodes))
        yield SimpleNamespace(nodes=nodes, url=f"redis+cluster://127.0.0.1:{nodes[0].port}")


@contextmanager
def migrate_slot(slot, source, target):
    """Keep the hash `slot` in migration during the block. Yield a function that moves keys."""

    def move_keys(key_count):
        for key in run_cluster_command(source, "getkeysinslot", slot, key_count):
            source.admin.migrate("127.0.0.1", target.port, key, 0, 5000)

    run_cluster_command(target, "setslot", slot, "importing", source.id)
    run_cluster_command(source, "setslot", slot, "migrating", target.id)
    yield move_keys
    move_keys(1000)
    for node in (target, source):
        run_cluster_command(node, "setslot", slot, "node", target.id)


@contextmanager
def run_sentinel_group():
    """Yield a `primary`, a `replica`, three `sentinels` and their `url`.

    The data nodes have the password "data", and the Sentinels have the password "watch".
    """
    with ExitStack() as stack:
        flags = "--requirepass", "data", "--masterauth", "data", *_FAST_SYNC_FLAGS
        primary = start_redis(stack, *flags, password="data")
        replica_flags = *flags, "--replicaof", "127.0.0.1", primary.port
        replica = start_redis(stack, *replica_flags, password="data")
        wait_until(lambda: replica.admin.info()["master_link_status"] == "up")
        config = f"""
            requirepass watch
            sentinel monitor main 127.0.0.1 {primary.port} 2
            sentinel auth-pass main data
            sentinel down-after-milliseconds main 1000
            sentinel failover-timeout main 2000
        """
        sentinels = [
            start_redis(stack, "--sentinel", config=config, password="watch") for _ in range(3)
        ]

        def is_ready(sentinel):
            state = sentinel.admin.sentinel_master("main")
            return (state["num-slaves"], state["num-other-sentinels"]) == (1, 2)

        wait_until(lambda: all(map(is_ready, sentinels)))
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in sentinels)
        url = f"redis+sentinel://:data@{hosts}/main?sentinel_password=watch"
        yield SimpleNamespace(primary=primary, replica=replica, sentinels=sentinels, url=url)
