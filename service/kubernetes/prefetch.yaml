# Warms the parents: four pods each pull a quarter of the corpus through the daemon of the node they land on.
# The Job belongs in the daemons' namespace.
apiVersion: batch/v1
kind: Job
metadata:
  name: rangefetch-prefetch
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 8
  template:
    metadata:
      labels: {app: rangefetch-prefetch}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: amd.com/gpu, operator: Exists}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7460
        runAsGroup: 7460
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rangefetch-prefetch}
      initContainers:
        # Without its node's daemon, prefetch would start a temporary one and fill the pod's own disk.
        - name: daemon-is-up
          image: registry.example.org/rangefetch:0.2.0
          args: [status]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: socket, mountPath: /run/rangefetch, readOnly: true}
      containers:
        - name: prefetch
          image: registry.example.org/rangefetch:0.2.0
          args: [prefetch, --share, $(JOB_COMPLETION_INDEX)/4, "https://example.org/corpus/part-{000..127}.npy"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: socket, mountPath: /run/rangefetch, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/rangefetch, type: Directory}
