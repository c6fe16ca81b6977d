# What workers.py lays over a worker's file, so that it can share its host. Not a stack of its own.

x-labels: &labels # workers.py keeps no other record of what it has started.
  muster.host: ${NODE_ADDRESS}
  muster.name: ${WORKER_NAME}
  muster.role: ${WORKER_ROLE}
  muster.gpus: ${WORKER_GPUS}
  muster.port: ${ENGINE_PORT}

services:
  engine:
    labels: *labels
    # Engines on one host move KV blocks by CUDA IPC. For that each needs its partner's device, and
    # a process id that differs from its partner's. So only CUDA narrows down an engine's GPUs.
    pid: host
    environment:
      CUDA_VISIBLE_DEVICES: ${WORKER_GPUS}
      CUDA_DEVICE_ORDER: PCI_BUS_ID # As nvidia-smi numbers them.

  agent:
    labels: *labels
    environment:
      MUSTER_ROLE: ${WORKER_ROLE}
      # `muster autoscale` may drain and stop any worker that has an instance, so only a named one does.
      MUSTER_LABEL: ${MUSTER_LABEL:-} gpus=${WORKER_GPUS} ${WORKER_NAME:+instance=}${WORKER_NAME}
