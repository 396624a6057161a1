# For the Prometheus Operator. It gives the targets the job name `rangefetch`, which the alerts and the dashboard expect.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rangefetch
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: rangefetch}
  podMetricsEndpoints:
    - port: metrics
