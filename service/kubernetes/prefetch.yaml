# Warms the parents: four pods each pull a quarter of the corpus through the daemon of the node they land on.
#
#   kubectl create -f service/kubernetes/prefetch.yaml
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
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rangefetch-prefetch}
      initContainers:
        # Without its node's daemon, prefetch would start a temporary one and fill the pod's own disk.
        - name: daemon-is-up
          image: registry.example.org/rangefetch
          args: [status]
          volumeMounts:
            - {name: socket, mountPath: /run/rangefetch}
      containers:
        - name: prefetch
          image: registry.example.org/rangefetch
          args: [prefetch, --share, $(INDEX)/4, "https://example.org/corpus/part-{000..127}.npy"]
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - {name: socket, mountPath: /run/rangefetch}
      volumes:
        - name: socket
          hostPath: {path: /run/rangefetch, type: Directory}
