# Lets ../kubernetes use haproxy.cfg as it is.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: rangefetch-router
    files: [haproxy.cfg]
