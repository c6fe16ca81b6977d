"""Lets vLLM's OffloadingConnector run on a CPU. vLLM loads it, in the environment of `get-vllm`.

Only the copies between the two caches need a GPU, and are replaced here. What is offloaded, loaded
and evicted, and every KV event, is vLLM's own doing.
"""

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class CopyingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return CopyingWorker([cache.tensor for cache in kv_caches.tensors], self.num_chunks)


class CopyingWorker(OffloadingWorker):
    """It copies at once, and takes a chunk to be one block."""

    def __init__(self, caches, blocks):
        self._caches = caches
        self._offloaded = [torch.empty(blocks, *one.shape[1:], dtype=one.dtype) for one in caches]
        self._finished = []

    def submit_store(self, job_id, source, target):
        return self._copy(job_id, self._caches, source, self._offloaded, target)

    def submit_load(self, job_id, source, target):
        return self._copy(job_id, self._offloaded, source, self._caches, target)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def _copy(self, job_id, sources, source, targets, target):
        for read, written in zip(sources, targets, strict=True):
            written[target.block_ids.tolist()] = read[source.block_ids.tolist()]
        self._finished.append(TransferResult(job_id, success=True))
        return True
