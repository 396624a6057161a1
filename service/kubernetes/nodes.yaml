# One daemon on each node. A pod reaches its own node's at http://x:TOKEN@rangefetch:7460, or on the socket
# if it mounts /run/rangefetch and runs as user 7460.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rangefetch-node
spec:
  selector:
    matchLabels: {app: rangefetch-node}
  template:
    metadata:
      labels: {app: rangefetch-node}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      initContainers:
        # The kubelet creates host folders as root.
        - name: own-folders
          image: rangefetch
          command: [install, -d, -o, "7460", -g, "7460", -m, "750", /var/cache/rangefetch, /run/rangefetch]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/rangefetch}
            - {name: socket, mountPath: /run/rangefetch}
      containers:
        - name: rangefetch
          image: rangefetch
          args: [serve, --parent, "http://rangefetch-router:7461", --max-size, 200GiB, --min-free, 20%]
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
            - {name: socket, mountPath: /run/rangefetch}
      volumes:
        # Best on a local SSD. --min-free stays above the point at which the kubelet evicts pods.
        - name: cache
          hostPath: {path: /var/cache/rangefetch, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/rangefetch, type: DirectoryOrCreate}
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
