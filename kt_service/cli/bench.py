"""`kt-bench`: measures the machine, the expert engine and whole models."""

import sys
from argparse import ArgumentParser

from kt_service.bench import (
    experts,
    growth,
    limits,
    load,
    memory,
    model,
    overhead,
    plan,
    quality,
    recovery,
    resident,
    routing,
    serve,
)
from kt_service.cli.options import add_settings, settings_from
from kt_service.common.errors import RequestError, ServiceError, StartError, shortage

BENCHMARKS = {
    "model": model,
    "serve": serve,
    "overhead": overhead,
    "memory": memory,
    "growth": growth,
    "plan": plan,
    "recovery": recovery,
    "quality": quality,
    "routing": routing,
    "resident": resident,
    "experts": experts,
    "limits": limits,
    "load": load,
}
TAKE_SHAPES = ("model", "overhead", "plan", "recovery")
TAKE_SETTINGS = (*TAKE_SHAPES, "memory", "quality", "routing", "resident")


def main() -> None:
    parser = ArgumentParser(prog="kt-bench", description="Measures the machine, the expert engine and whole models.")
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, benchmark in BENCHMARKS.items():
        command = commands.add_parser(name, help=benchmark.__doc__, description=benchmark.__doc__, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print JSON lines instead of a table")
        benchmark.add_arguments(command)
        if name in TAKE_SETTINGS:
            add_settings(command, needs_model=name not in TAKE_SHAPES)
    args = parser.parse_args()
    try:
        if args.benchmark in TAKE_SETTINGS:
            args.settings = settings_from(args)
        BENCHMARKS[args.benchmark].run(args)
    except (StartError, ServiceError, RequestError) as error:
        sys.exit(f"kt-bench: {shortage(error) or error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
