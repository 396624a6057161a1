# One daemon on each node. Its cache and its socket are host folders, so its namespace needs the `privileged` policy.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rangefetch-node
spec:
  selector:
    matchLabels: {app: rangefetch-node}
  template:
    metadata:
      labels: {app: rangefetch-node, app.kubernetes.io/name: rangefetch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7462"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: rangefetch-node
      # Add any other taint that your GPU nodes have, here and in prefetch.yaml.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: amd.com/gpu, operator: Exists}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7460
        runAsGroup: 7460
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates host folders as root.
        - name: own-folders
          image: rangefetch
          command: [sh, -c, "IFS=,; install -d -o 7460 -g 7460 -m 750 /run/rangefetch $RANGEFETCH_CACHE_DIR"]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/rangefetch}
            - {name: socket, mountPath: /run/rangefetch}
      containers:
        - name: rangefetch
          image: rangefetch
          # Allow 512 MiB for each worker. A limit on memory would also limit the kernel's cache of the files.
          args: [serve, --parent, "http://rangefetch-router:7461", --max-size, 200GiB, --min-free, 20%, --workers, "8"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          ports:
            - {name: data, containerPort: 7460}
            - {name: metrics, containerPort: 7462}
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
          livenessProbe:
            httpGet: {path: /-/healthy, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          envFrom:
            - configMapRef: {name: rangefetch}
            # AWS_ACCESS_KEY_ID, HF_TOKEN and the like, if the origin needs them.
            - secretRef: {name: rangefetch-origin, optional: true}
          env:
            - {name: RANGEFETCH_GROUP, value: "7460"}
          resources:
            requests: {cpu: "2", memory: 5Gi}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/rangefetch}
            - {name: socket, mountPath: /run/rangefetch}
            - {name: token, mountPath: /etc/rangefetch, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # Best on a local SSD. --min-free stays above the point at which the kubelet evicts pods.
        - name: cache
          hostPath: {path: /var/cache/rangefetch, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/rangefetch, type: DirectoryOrCreate}
        - name: token
          secret: {secretName: rangefetch}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: rangefetch
spec:
  internalTrafficPolicy: Local
  selector: {app: rangefetch-node}
  ports:
    - {name: data, port: 7460, targetPort: data}
