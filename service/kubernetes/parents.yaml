# The parents share the corpus between them. If you change the replicas, change parents.cfg too.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rangefetch-parent
spec:
  replicas: 2
  serviceName: rangefetch-parent
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: rangefetch-parent}
  template:
    metadata:
      labels: {app: rangefetch-parent, app.kubernetes.io/name: rangefetch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7462"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: rangefetch-shared
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: amd.com/gpu, operator: Exists}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rangefetch-parent}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7460
        runAsGroup: 7460
        fsGroup: 7460
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rangefetch
          image: rangefetch
          args: [serve, --cache-dir, /var/cache/rangefetch/parent, --max-size, 900GiB, --workers, "4"]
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
          resources:
            requests: {cpu: "1", memory: 3Gi}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/rangefetch}
            - {name: socket, mountPath: /run/rangefetch}
            - {name: token, mountPath: /etc/rangefetch, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          emptyDir: {}
        - name: token
          secret: {secretName: rangefetch}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
---
apiVersion: v1
kind: Service
metadata:
  name: rangefetch-parent
spec:
  clusterIP: None
  # The router does its own health checks.
  publishNotReadyAddresses: true
  selector: {app: rangefetch-parent}
  ports:
    - {name: data, port: 7460, targetPort: data}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rangefetch-parent
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: rangefetch-parent}
