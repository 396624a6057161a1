apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: rangefetch-node
value: 1000000
description: Every trainer on a node needs that node's daemon, so the daemon gets a place even on a full node.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: rangefetch-shared
value: 1000000
preemptionPolicy: Never
description: Parents and routers are evicted late. Nodes can do without them, so they never push a trainer out.
