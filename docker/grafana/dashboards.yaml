apiVersion: 1
providers:
  - name: jetfarm
    type: file
    options: {path: /etc/grafana/dashboards}
