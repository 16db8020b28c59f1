"""Runs a Ray cluster of two nodes on loopback. A line on stdin removes the node that it names."""

import sys

from radixserve.engine.distributed.replicas.runtime import on_loopback_alone

QUICK_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}

if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    with on_loopback_alone():
        cluster = Cluster()
        # The head has no cores to give, and so can't be lost with a replica.
        cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=QUICK_HEALTH_CHECKS)
        nodes = {node.node_id: node for node in (cluster.add_node(num_cpus=2) for _ in range(2))}
    print(cluster.address, flush=True)
    for line in sys.stdin:
        cluster.remove_node(nodes[line.strip()], allow_graceful=False)
        print("removed", flush=True)
    cluster.shutdown()
