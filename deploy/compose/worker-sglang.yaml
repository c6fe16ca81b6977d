# One SGLang worker and its agent. Settings come from .env; see docs/deploy.md.
# NOT RUN ON A GPU: the flags were only checked with SGLang's own argument parser.

name: muster-worker

# The roles that workers.py may start, each with the variables that it sets.
x-roles:
  prefill: { ROLE: prefill }
  decode: { ROLE: decode }
  aggregated: { ROLE: "null" }

services:
  engine:
    extends: { file: node.yaml, service: gpu-engine }
    image: ${ENGINE_IMAGE:-lmsysorg/sglang:latest}
    command:
      - python3
      - -m
      - sglang.launch_server
      - --model-path=${MODEL:?set it in .env}
      - --host=${NODE_ADDRESS}
      - --port=${ENGINE_PORT:-8001}
      - --tp-size=${TP:-1}
      - --page-size=64
      - --enable-cache-report # Or its answers do not tell their cache hits.
      - --disaggregation-mode=${ROLE:?set it in .env to prefill or decode}
      - --disaggregation-transfer-backend=nixl
      - --disaggregation-bootstrap-port=${BOOTSTRAP_PORT:-8998}
      - --nccl-port=${NCCL_PORT:-28765} # Engines that start together could choose the same one.
      - '--kv-events-config={"publisher": "zmq", "endpoint": "tcp://*:${KV_EVENTS_PORT:-5557}", "replay_endpoint": "tcp://*:${KV_REPLAY_PORT:-5657}"}'
    environment:
      SGLANG_HOST_IP: ${NODE_ADDRESS}

  agent:
    extends: { file: node.yaml, service: agent }
    depends_on: [engine] # So it is stopped first, and drains while the engine still runs.
