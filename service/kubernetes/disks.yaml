# A patch for nodes that have two disks, at /mnt/nvme0 and /mnt/nvme1. Raise --max-size in nodes.yaml to match.
# A folder has the same path in the pod as on the node, and so must it in a trainer that reads hits directly.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rangefetch-node
spec:
  template:
    spec:
      initContainers:
        - name: own-folders
          env: &folders
            - {name: RANGEFETCH_CACHE_DIR, value: "/mnt/nvme0/rangefetch,/mnt/nvme1/rangefetch"}
          volumeMounts: &mounts
            - {name: nvme0, mountPath: /mnt/nvme0/rangefetch}
            - {name: nvme1, mountPath: /mnt/nvme1/rangefetch}
      containers:
        - name: rangefetch
          env: *folders
          volumeMounts: *mounts
      volumes:
        - name: nvme0
          hostPath: {path: /mnt/nvme0/rangefetch, type: DirectoryOrCreate}
        - name: nvme1
          hostPath: {path: /mnt/nvme1/rangefetch, type: DirectoryOrCreate}
