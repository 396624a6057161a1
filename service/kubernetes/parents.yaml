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
      labels: {app: rangefetch-parent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 7460, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: rangefetch
          image: rangefetch
          args: [serve, --cache-dir, /var/cache/rangefetch/parent, --max-size, 900GiB]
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
            - name: RANGEFETCH_TOKEN
              valueFrom:
                secretKeyRef: {name: rangefetch, key: token}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/rangefetch}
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
