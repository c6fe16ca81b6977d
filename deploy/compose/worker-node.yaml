# One worker on a host of its own: the simulated devengine, and its agent. The files beside this one
# do the same for real engines. Settings come from .env; see .env.example and docs/deploy.md.

name: muster-worker

# The roles that workers.py may start, each with the variables that it sets.
x-roles:
  prefill: { ROLE: prefill }
  decode: { ROLE: decode }
  aggregated: { ROLE: aggregated }
  any: { ROLE: any }

services:
  engine:
    extends: { file: services.yaml, service: muster }
    command: [devengine, --simulated, --decode-seconds-per-token=0.02]
    network_mode: host
    environment:
      MUSTER_HOST: ${NODE_ADDRESS}
      MUSTER_PORT: ${ENGINE_PORT:-8001}
      MUSTER_ROLE: ${ROLE:?set it in .env to prefill, decode or any}

  agent:
    extends: { file: node.yaml, service: agent }
    depends_on: [engine] # So it is stopped first, and drains while the engine still runs.
    environment:
      MUSTER_TOKENIZER: /opt/muster/simulated_tokenizer
