# What the files for several hosts extend. Not a stack of its own.
#
# These use the host's network. Processes then listen at the very address that they advertise, and
# engines reach the RDMA devices over which they move KV blocks.

x-node: &node
  MUSTER_ETCD: ${MUSTER_ETCD:?set it in .env to the URLs of every etcd member}
  MUSTER_CLUSTER_SECRET: ${MUSTER_CLUSTER_SECRET:?set it in .env, the same on every host}
  MUSTER_HOST: ${NODE_ADDRESS:?set it in .env to this host's address on the private network}

services:
  monitor:
    extends: { file: services.yaml, service: builder }
    command: [monitor]
    network_mode: host
    environment:
      <<: *node
      MUSTER_PORT: 8300

  proxy:
    extends: { file: services.yaml, service: muster }
    command: [proxy]
    network_mode: host
    environment:
      <<: *node
      MUSTER_API_KEY: ${MUSTER_API_KEY:-}
      MUSTER_TTFT_TARGET: ${MUSTER_TTFT_TARGET:-}
      MUSTER_ITL_TARGET: ${MUSTER_ITL_TARGET:-}
      HF_TOKEN: ${HF_TOKEN:-} # For the tokenizers of gated models.
    stop_grace_period: 11m # Longer than --shutdown-delay and --shutdown-timeout together.

  agent:
    extends: { file: services.yaml, service: builder }
    command: [agent]
    network_mode: host
    environment:
      <<: *node
      MUSTER_PORT: ${AGENT_PORT:-8200}
      MUSTER_URL: http://${NODE_ADDRESS}:${ENGINE_PORT:-8001}
      MUSTER_ROLE: ${ROLE:-}
    stop_grace_period: 6m # Longer than --drain-timeout.

  gpu-engine:
    image: none # Each engine's file names its own.
    network_mode: host
    restart: unless-stopped
    ipc: host # Engines' processes talk through shared memory.
    ulimits:
      memlock: -1 # RDMA pins memory.
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - ${MODELS:-~/.cache/huggingface}:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
