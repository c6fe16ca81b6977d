# One TensorRT-LLM worker and its agent. Settings come from .env; see docs/deploy.md.
# NOT RUN ON A GPU: the flags were checked against TensorRT-LLM's source and documentation only.

name: muster-worker

# The roles that workers.py may start, each with the variables that it sets.
x-roles:
  prefill: { ROLE: prefill }
  decode: { ROLE: decode }
  aggregated: { ROLE: aggregated }
  any: { ROLE: any }

services:
  engine:
    extends: { file: node.yaml, service: gpu-engine }
    image: ${ENGINE_IMAGE:-nvcr.io/nvidia/tensorrt-llm/release:1.2.0}
    command:
      - trtllm-serve
      - ${MODEL:?set it in .env}
      - --host=${NODE_ADDRESS}
      - --port=${ENGINE_PORT:-8001}
      - --tp_size=${TP:-1}
      - --extra_llm_api_options=/etc/trtllm.yaml
    configs:
      - source: ${ROLE:?set it in .env to prefill, decode or any}
        target: /etc/trtllm.yaml
    ulimits:
      stack: 67108864 # 64 MiB, as NVIDIA runs this image.

  agent:
    extends: { file: node.yaml, service: agent }
    depends_on: [engine] # So it is stopped first, and drains while the engine still runs.
    environment:
      MUSTER_ROLE: ${ROLE:?set it in .env to prefill, decode or any}
      MUSTER_TOKENIZER: ${MODEL}

# The engine's options, under each name that ROLE may have.
configs:
  prefill: &prefill
    content: |
      disable_overlap_scheduler: true # With overlap, 1.2 refuses every prefill.
      cache_transceiver_config:
        backend: DEFAULT # Without a backend the worker refuses disaggregated requests.
        kv_transfer_timeout_ms: 60000 # Or blocks that no decode worker pulls stay pinned for ever.
      kv_cache_config:
        enable_block_reuse: true
        event_buffer_max_size: 16384 # KV events, which the agent reads.
  decode: &decode
    content: |
      cache_transceiver_config:
        backend: DEFAULT
        kv_transfer_timeout_ms: 60000
      kv_cache_config:
        enable_block_reuse: true
        event_buffer_max_size: 16384
  context: *prefill
  generation: *decode
  aggregated: *decode
  any: *prefill
