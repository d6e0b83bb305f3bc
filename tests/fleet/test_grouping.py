"""Which processes on a cluster make one replica."""

from stallscope.fleet.cluster import Node
from stallscope.observe.engine_processes import EngineTree
from stallscope.workflows.cluster.replicas import PlacedTree, group_replicas

NODES = [Node(str(n), f"host{n}", f"10.0.0.{n}", 1, False) for n in range(4)]


def placed(host, root, listens=None, *connections):
    return PlacedTree(
        host, EngineTree(root, "vllm", frozenset({root}), listens, frozenset(connections))
    )


def grouped(*members):
    replicas = group_replicas(list(members), NODES)
    return {replica.name: [member.tree.root for member in replica.members] for replica in replicas}


def test_ranks_go_with_the_server_that_they_reach_even_through_each_other():
    a, b, c, d = ((f"10.0.0.{n}", 500 + n) for n in range(4))
    assert grouped(
        placed(2, 30, None, (c, b)),
        placed(1, 20, None, (b, a), (b, c)),
        placed(0, 10, ("0.0.0.0", 8000), (a, b), (a, d)),
        placed(3, 40, ("::", 8000), (d, a)),
        placed(3, 50),
    ) == {"10.0.0.0:8000": [10, 20, 30], "10.0.0.3:8000": [40], "10.0.0.3/50": [50]}


def test_loopback_joins_nothing_across_hosts():
    one, other = ("127.0.0.1", 1), ("127.0.0.1", 2)
    assert grouped(
        placed(0, 10, ("127.0.0.1", 8000), (one, other)),
        placed(1, 20, None, (other, one)),
        placed(0, 30, None, (other, one)),
    ) == {"10.0.0.0:8000": [10, 30], "10.0.0.1/20": [20]}
