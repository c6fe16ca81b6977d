# For several hosts. Put in the control hosts' addresses, and the cluster secret in the file below.
# The monitors list every agent, so workers are followed wherever they start.

global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: muster-proxy
    authorization: &secret
      type: Bearer # Some versions have no default for it in service discovery.
      credentials_file: /run/prometheus/cluster-secret
    static_configs:
      - targets: [10.0.0.1:8101, 10.0.0.2:8101, 10.0.0.3:8101]
      - targets: [10.0.0.1:8102, 10.0.0.2:8102, 10.0.0.3:8102]

  - job_name: muster-agent
    authorization: *secret
    http_sd_configs: # An agent that several monitors list is scraped once.
      - { url: "http://10.0.0.1:8300/agents", authorization: *secret, refresh_interval: 10s }
      - { url: "http://10.0.0.2:8300/agents", authorization: *secret, refresh_interval: 10s }
      - { url: "http://10.0.0.3:8300/agents", authorization: *secret, refresh_interval: 10s }

  - job_name: muster-monitor
    authorization: *secret
    static_configs:
      - targets: [10.0.0.1:8300, 10.0.0.2:8300, 10.0.0.3:8300]
