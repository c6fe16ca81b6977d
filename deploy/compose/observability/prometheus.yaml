# Docker's DNS answers a service's name with every replica's address, so targets follow --scale.

global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: muster-proxy
    authorization: &secret
      credentials_file: /run/prometheus/cluster-secret
    dns_sd_configs:
      - { names: [proxy], type: A, port: 8100, refresh_interval: 10s }

  - job_name: muster-agent
    authorization: *secret
    dns_sd_configs:
      - { names: [agent], type: A, port: 8200, refresh_interval: 10s }

  - job_name: muster-monitor
    authorization: *secret
    dns_sd_configs:
      - { names: [monitor], type: A, port: 8300, refresh_interval: 10s }
