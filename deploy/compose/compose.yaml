# A whole cluster on one host, with no GPU: docker compose up --detach --wait
# See docs/deploy.md.

name: muster

x-cluster: &cluster
  MUSTER_ETCD: http://etcd-1:2379,http://etcd-2:2379,http://etcd-3:2379
  MUSTER_HOST: 0.0.0.0
  MUSTER_CLUSTER_SECRET: ${MUSTER_CLUSTER_SECRET:-}
  MUSTER_CLUSTER_SECRET_FILE: /run/muster/secret # Generated, unless the line above has a value.

x-etcd: &etcd
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380,etcd-3=http://etcd-3:2380

# An agent that runs a devengine. It advertises the container's name, which unlike its address is
# never handed to another container, and survives a reconnection to the network.
x-worker: &worker
  extends: { file: services.yaml, service: muster }
  entrypoint: [sh, -c]
  command:
    - >-
      exec muster agent --url http://127.0.0.1:8001 --tokenizer /opt/muster/simulated_tokenizer
      --advertise-host "$$HOSTNAME" --advertise-url "http://$$HOSTNAME:8001"
      -- muster devengine --simulated --engine "$$MUSTER_ENGINE" --role "$$MUSTER_ROLE"
      --host 0.0.0.0 --port 8001 ${DEVENGINE_FLAGS:---decode-seconds-per-token 0.02}
  networks:
    default: { aliases: [agent] } # Prometheus finds the workers of every role by this name.
  volumes: [secret:/run/muster]
  stop_grace_period: 6m # Longer than --drain-timeout and the engine's stop together.
  deploy: { replicas: 2 }

x-worker-environment: &worker-environment
  <<: *cluster
  MUSTER_PORT: 8200
  MUSTER_ENGINE: ${ENGINE:-trtllm}

services:
  balancer:
    extends: { file: services.yaml, service: balancer }
    ports: ["${API_BIND:-127.0.0.1:8000}:8000"]

  proxy:
    extends: { file: services.yaml, service: builder }
    command: [proxy]
    environment:
      <<: *cluster
      MUSTER_PORT: 8000
      MUSTER_ADMIN_PORT: 8100
      MUSTER_API_KEY: ${MUSTER_API_KEY:-}
      MUSTER_TTFT_TARGET: ${MUSTER_TTFT_TARGET:-}
      MUSTER_ITL_TARGET: ${MUSTER_ITL_TARGET:-}
    volumes: [secret:/run/muster]
    stop_grace_period: 11m # Longer than --shutdown-delay and --shutdown-timeout together.
    deploy: { replicas: 2 }

  monitor:
    extends: { file: services.yaml, service: muster }
    command: [monitor]
    environment:
      <<: *cluster
      MUSTER_PORT: 8300
    ports: ["127.0.0.1:${DASHBOARD_PORTS:-8300-8301}:8300"] # One for each replica.
    volumes: [secret:/run/muster]
    deploy: { replicas: 2 }

  context:
    <<: *worker
    environment:
      <<: *worker-environment
      MUSTER_ROLE: context

  generation:
    <<: *worker
    environment:
      <<: *worker-environment
      MUSTER_ROLE: generation

  any:
    <<: *worker
    environment:
      <<: *worker-environment
      MUSTER_ROLE: any
    deploy: { replicas: 0 } # Until --scale asks for some.

  prometheus:
    extends: { file: observability/services.yaml, service: prometheus }
    profiles: [observability]
    depends_on:
      monitor: { condition: service_healthy } # By then the secret has been generated.
    volumes: [secret:/run/muster:ro, prometheus:/prometheus]

  grafana:
    extends: { file: observability/services.yaml, service: grafana }
    profiles: [observability]

  etcd-1:
    extends: { file: services.yaml, service: etcd }
    environment:
      <<: *etcd
      ETCD_NAME: etcd-1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-1:2380
    volumes: [etcd-1:/etcd-data]

  etcd-2:
    extends: { file: services.yaml, service: etcd }
    environment:
      <<: *etcd
      ETCD_NAME: etcd-2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-2:2380
    volumes: [etcd-2:/etcd-data]

  etcd-3:
    extends: { file: services.yaml, service: etcd }
    environment:
      <<: *etcd
      ETCD_NAME: etcd-3
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-3:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-3:2380
    volumes: [etcd-3:/etcd-data]

volumes:
  secret:
  prometheus:
  etcd-1:
  etcd-2:
  etcd-3:
