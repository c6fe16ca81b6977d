"""Runs an engine's own argument parser, in that engine's environment, and starts nothing.

The arguments are the engine's name and a JSON list of command lines. The last line of output is a
JSON list: for each command line the options, or null if the engine refuses it.
"""

import argparse
import dataclasses
import json
import os
import sys
import traceback


def vllm(arguments):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(arguments)
    serve.validate(options)
    return vars(options)


def sglang(arguments):
    import sglang_on_cpu

    os.environ.update(sglang_on_cpu.ENVIRONMENT)
    sglang_on_cpu.replace_absent_packages()
    sglang_on_cpu.replace_triton()
    from sglang.srt.disaggregation.kv_events import KVEventsConfig
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    options = parser.parse_args(arguments)
    events = KVEventsConfig.model_validate_json(options.kv_events_config, extra="forbid")
    return vars(options) | {"kv_events_config": events.model_dump()}


def parsed(parse, arguments):
    try:
        return parse(arguments)
    except (SystemExit, ValueError):
        traceback.print_exc()
        return None


def plain(value):
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


if __name__ == "__main__":
    parse = {"vllm": vllm, "sglang": sglang}[sys.argv[1]]
    print(json.dumps([parsed(parse, line) for line in json.loads(sys.argv[2])], default=plain))
