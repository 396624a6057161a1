# kubectl create secret generic rangefetch --from-literal=token="$(openssl rand -hex 32)"
# kubectl apply -k service/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../router
  - router.yaml
  - parents.yaml
  - nodes.yaml
images:
  # Build service/Dockerfile, push it, and name it here and in prefetch.yaml.
  - name: rangefetch
    newName: registry.example.org/rangefetch
configMapGenerator:
  - name: rangefetch
    literals:
      # What may be read. Separate prefixes with commas.
      - RANGEFETCH_ALLOW=https://example.org/corpus/
      - RANGEFETCH_LISTEN=0.0.0.0:7460
      - RANGEFETCH_METRICS_LISTEN=0.0.0.0:7462
      - RANGEFETCH_LOG_FORMAT=json
  - name: rangefetch-router-parents
    files: [parents.cfg]
