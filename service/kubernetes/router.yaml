# Routers keep no state and all hash alike, so add replicas for bandwidth.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rangefetch-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: rangefetch-router}
  template:
    metadata:
      labels: {app: rangefetch-router}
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
            matchLabels: {app: rangefetch-router}
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:3.0
          command: [haproxy, -W, -db, -f, /config/haproxy.cfg, -f, /config/parents.cfg]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: data, containerPort: 7461}
          readinessProbe:
            tcpSocket: {port: data}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: rangefetch-router}
              - configMap: {name: rangefetch-router-parents}
---
apiVersion: v1
kind: Service
metadata:
  name: rangefetch-router
spec:
  selector: {app: rangefetch-router}
  ports:
    - {name: data, port: 7461, targetPort: data}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rangefetch-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: rangefetch-router}
