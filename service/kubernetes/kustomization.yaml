# docs/deployment.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../router
  - priorities.yaml
  - router.yaml
  - parents.yaml
  - nodes.yaml
  # With the Prometheus Operator:
  # - podmonitor.yaml
# For nodes with several disks:
# patches:
#   - path: disks.yaml
images:
  # Build service/Dockerfile, push it, and name it here and in prefetch.yaml.
  - name: rangefetch
    newName: registry.example.org/rangefetch
    newTag: 0.2.0
configMapGenerator:
  - name: rangefetch
    literals:
      # What may be read. Separate prefixes with commas.
      - RANGEFETCH_ALLOW=https://example.org/corpus/
      - RANGEFETCH_LISTEN=0.0.0.0:7460
      - RANGEFETCH_METRICS_LISTEN=0.0.0.0:7462
      - RANGEFETCH_LOG_FORMAT=json
      # A file, because a reload reads it again, whereas a variable would need a restart.
      - RANGEFETCH_TOKEN_FILE=/etc/rangefetch/token
  - name: rangefetch-router-parents
    files: [parents.cfg]
