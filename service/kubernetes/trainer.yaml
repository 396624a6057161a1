# A trainer that passes the `restricted` policy, and uses the socket and the cache of its node's daemon.
#
# That policy forbids host folders in a pod, but allows claims. So an administrator makes these two volumes for each
# namespace whose pods may read everything that the daemon's credentials can.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: rangefetch-socket
spec:
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  hostPath: {path: /run/rangefetch, type: Directory}
  storageClassName: rangefetch-node
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: rangefetch-cache
spec:
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  hostPath: {path: /var/cache/rangefetch, type: Directory}
  storageClassName: rangefetch-node
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rangefetch-socket
spec:
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
  storageClassName: rangefetch-node
  volumeName: rangefetch-socket
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rangefetch-cache
spec:
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
  storageClassName: rangefetch-node
  volumeName: rangefetch-cache
---
apiVersion: v1
kind: Pod
metadata:
  name: trainer
  labels: {app: trainer}
spec:
  restartPolicy: Never
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    supplementalGroups: [7460]  # The daemon's group.
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: trainer
      image: registry.example.org/trainer:1
      command: [python, train.py]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      env:
        - {name: RANGEFETCH_SOCKET, value: /run/rangefetch/daemon.sock}
      volumeMounts:
        - {name: socket, mountPath: /run/rangefetch, readOnly: true}
        # With the cache at the daemon's own path, a Python client reads its hits directly.
        - {name: cache, mountPath: /var/cache/rangefetch, readOnly: true}
  volumes:
    - name: socket
      persistentVolumeClaim: {claimName: rangefetch-socket, readOnly: true}
    - name: cache
      persistentVolumeClaim: {claimName: rangefetch-cache, readOnly: true}
