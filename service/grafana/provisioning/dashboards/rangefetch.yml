apiVersion: 1
providers:
  - name: rangefetch
    type: file
    options:
      path: /etc/grafana/dashboards
