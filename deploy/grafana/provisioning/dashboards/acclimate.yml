apiVersion: 1
providers:
  - name: acclimate
    type: file
    options:
      path: /etc/grafana/dashboards
