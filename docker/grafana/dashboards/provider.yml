apiVersion: 1
providers:
  - name: emeritus
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
