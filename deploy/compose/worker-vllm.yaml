# One vLLM worker and its agent. Settings come from .env; see docs/deploy.md.
# NOT RUN ON A GPU: the flags were only checked with vLLM's own argument parser.

name: muster-worker

# The roles that workers.py may start, each with the variables that it sets.
x-roles:
  prefill: { ROLE: prefill, KV_ROLE: kv_producer }
  decode: { ROLE: decode, KV_ROLE: kv_consumer }
  aggregated: { ROLE: aggregated, KV_ROLE: kv_both }
  any: { ROLE: any, KV_ROLE: kv_both }

services:
  engine:
    extends: { file: node.yaml, service: gpu-engine }
    image: ${ENGINE_IMAGE:-vllm/vllm-openai:latest}
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:?set it in .env}
      - --host=${NODE_ADDRESS}
      - --port=${ENGINE_PORT:-8001}
      - --tensor-parallel-size=${TP:-1}
      - --enable-prompt-tokens-details
      - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "${KV_ROLE:?set it in .env to kv_producer for prefill, kv_consumer for decode, kv_both for any}"}'
      - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://127.0.0.1:${KV_EVENTS_PORT:-5557}", "replay_endpoint": "tcp://127.0.0.1:${KV_REPLAY_PORT:-5657}"}'
    environment:
      VLLM_NIXL_SIDE_CHANNEL_HOST: ${NODE_ADDRESS}
      VLLM_NIXL_SIDE_CHANNEL_PORT: ${SIDE_CHANNEL_PORT:-5600}

  agent:
    extends: { file: node.yaml, service: agent }
    depends_on: [engine] # So it is stopped first, and drains while the engine still runs.
    environment:
      MUSTER_ROLE: ${ROLE:?set it in .env to prefill, decode or any}
