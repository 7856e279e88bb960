"""`tp-triton check | tune | estimate`. Each command has `add_arguments`, `run` for its report, and `render`."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from tp_triton import __version__
from tp_triton.cli import check, estimate, tune
from tp_triton.cli.ranks import RankError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tp-triton", description="Tensor-parallel transformer layers for PyTorch.")
    parser.add_argument("--version", action="version", version=f"tp-triton {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("check", check), ("tune", tune), ("estimate", estimate)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
        command.set_defaults(module=module)
    arguments = parser.parse_args(argv)
    try:
        with redirect_stdout(sys.stderr):
            report = arguments.module.run(arguments)
    except RuntimeError as error:
        print(f"{error.details if isinstance(error, RankError) else ''}tp-triton: error: {error}", file=sys.stderr)
        return 1
    except (ValueError, OSError, ImportError) as error:
        print(f"tp-triton: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("tp-triton: interrupted", file=sys.stderr)
        return 130
    if report is None:  # under torchrun, rank 0 reports
        return 0
    if arguments.json:  # JSON has no NaN, which is just what a failed check may hold
        print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))
    else:
        print(arguments.module.render(report))
    return 0 if report.get("passed", True) else 1
