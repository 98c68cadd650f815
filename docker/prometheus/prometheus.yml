# For Compose and Kubernetes alike: in both, a role's name resolves to the address of each of its replicas.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

# To be told of alerts, name your Alertmanager:
# alerting:
#   alertmanagers: [{static_configs: [{targets: ["alertmanager:9093"]}]}]

scrape_configs:
  - job_name: dispatcher
    dns_sd_configs: [{names: [dispatcher], type: A, port: 8000, refresh_interval: 10s}]
  - job_name: ledger
    dns_sd_configs: [{names: [ledger], type: A, port: 8000, refresh_interval: 10s}]
  - job_name: gateway
    dns_sd_configs: [{names: [gateway], type: A, port: 9100, refresh_interval: 10s}]
  - job_name: worker
    dns_sd_configs: [{names: [worker], type: A, port: 8000, refresh_interval: 10s}]
