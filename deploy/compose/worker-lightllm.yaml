# One LightLLM worker and its agent. Settings come from .env; see docs/deploy.md.
# NOT RUN ON A GPU: the flags were checked against LightLLM's source and documentation only.

name: muster-worker

# The roles that workers.py may start, each with the variables that it sets.
x-roles:
  prefill: { ROLE: prefill }
  decode: { ROLE: decode }
  aggregated: { ROLE: normal, BRIDGE_PORT: "" } # It needs no bridge.

services:
  engine:
    extends: { file: node.yaml, service: gpu-engine }
    image: ${ENGINE_IMAGE:-ghcr.io/modeltc/lightllm:main}
    command:
      - python
      - -m
      - lightllm.server.api_server
      - --model_dir=/model
      - --model_name=${MODEL:?set it in .env}
      - --host=${NODE_ADDRESS}
      - --port=${ENGINE_PORT:-8001}
      - --tp=${TP:-1}
      - --run_mode=${ROLE:?set it in .env to prefill or decode}
      - --pd_master_ip=127.0.0.1 # The agent's bridge.
      - --pd_master_port=${BRIDGE_PORT:-1212}
      - --nccl_port=${NCCL_PORT:-28765} # Some versions also name their shared memory after it.
    volumes:
      - ${MODEL_DIR:?set it in .env to the folder that holds the model}:/model:ro

  agent:
    extends: { file: node.yaml, service: agent }
    depends_on: [engine] # So it is stopped first, and drains while the engine still runs.
    environment:
      MUSTER_ENGINE: lightllm
      MUSTER_BRIDGE_PORT: ${BRIDGE_PORT-1212}
      MUSTER_BRIDGE_HTTP_PORT: ${BRIDGE_HTTP_PORT:-8201}
      MUSTER_TOKENIZER: ${MODEL}
    volumes:
      - ${MODEL_DIR}:/model:ro # The bridge renders the model's chat template.
