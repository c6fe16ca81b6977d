"""Steps vLLM through scenarios, in vLLM's own environment: on_vllm.py JOB.json RESULT.json.

The engine runs in this process, so a step's CPU time is known, whatever else the machine does.
"""

import json
import random
import sys
import time
from pathlib import Path

from vllm import EngineArgs, LLMEngine, SamplingParams


def play(engine, chunk, requests):
    scheduler = engine.engine_core.engine_core.scheduler
    scheduler.max_num_scheduled_tokens = chunk
    schedule, steps = type(scheduler).schedule, []

    def number(request_id):
        return int(request_id.partition("-")[0])

    def recorded(*arguments):
        running = [number(request.request_id) for request in scheduler.running]
        output = schedule(scheduler, *arguments)
        preempted = sorted(map(number, output.preempted_req_ids))
        steps[-1] |= {"running": running, "preempted": preempted}
        steps[-1]["tokens"] = output.total_num_scheduled_tokens
        return output

    scheduler.schedule = recorded
    while engine.has_unfinished_requests() or len(steps) <= requests[-1][0]:
        for index, (at, prompt, output) in enumerate(requests):
            if at == len(steps):
                ids = random.choices(range(259, 515), k=prompt)
                sampling = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True)
                engine.add_request(str(index), {"prompt_token_ids": ids}, sampling)
        steps.append({"tokens": 0, "running": [], "preempted": []})
        started = time.process_time()
        gained = [number(output.request_id) for output in engine.step()]
        steps[-1] |= {"seconds": time.process_time() - started, "gained": sorted(gained)}
    return steps


def main(job, result):
    job = json.loads(Path(job).read_text())
    arguments = EngineArgs(
        model=job["model"],
        dtype="float32",
        enforce_eager=True,
        distributed_executor_backend="uni",
        enable_prefix_caching=False,
        max_model_len=min(4096, job["kv_tokens"]),
        max_num_seqs=64,
        max_num_batched_tokens=max(chunk for chunk, _ in job["scenarios"]),
        block_size=job["block_tokens"],
        kv_cache_memory_bytes=2**29,
        num_gpu_blocks_override=job["kv_tokens"] // job["block_tokens"] + 1,  # One is never used.
    )
    engine = LLMEngine.from_engine_args(arguments)
    Path(result).write_text(json.dumps([play(engine, *each) for each in job["scenarios"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
