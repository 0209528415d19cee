"""Fused cross-entropy for MLX."""

import argparse
import sys

from .commands import bench, check, lora


def main() -> int:
    if sys.argv[1:2] == ["lora"]:  # its flags are mlx-lm's to parse
        return lora.run(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="python -m mlx_xent", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in ("check", check), ("bench", bench):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    commands.add_parser("lora", help=lora.__doc__)
    args = parser.parse_args()
    try:
        return int(args.run(args))
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
