"""Replays scenarios on Dynamo's simulator, in its environment: on_mocker.py JOB.json RESULT.json.

It runs in virtual time. All of a scenario's requests arrive at once.
"""

import json
import sys
from pathlib import Path

from dynamo._core import run_mocker_trace_replay


def play(job, trace, chunk, requests):
    lines = (
        {"timestamp": 0, "input_length": prompt, "output_length": output, "hash_ids": [index]}
        for index, (_, prompt, output) in enumerate(requests)
    )
    trace.write_text("".join(json.dumps(line) + "\n" for line in lines))
    engine = {
        "block_size": job["block_tokens"],
        "num_gpu_blocks": job["kv_tokens"] // job["block_tokens"],
        "max_num_batched_tokens": chunk,
        "enable_prefix_caching": False,
    }
    replay = run_mocker_trace_replay(
        [trace],
        extra_engine_args={"engine": engine},
        trace_block_size=max(prompt for _, prompt, _ in requests),
        capture_per_request=True,
    )
    # Its records come in no set order. Within a scenario no two requests have the same lengths.
    records = {(each["input_length"], each["output_length"]): each for each in replay.per_request}
    ordered = [records[prompt, output] for _, prompt, output in requests]
    return [
        {
            "ttft": each["ttft_ms"] / 1000,
            "itl": each["itl_ms"] / 1000,
            "preemptions": each["readmission_count"],
        }
        for each in ordered
    ]


def main(job, result):
    job, trace = json.loads(Path(job).read_text()), Path(result).with_suffix(".jsonl")
    Path(result).write_text(json.dumps([play(job, trace, *each) for each in job["scenarios"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
