"""Fused cross-entropy for MLX."""

import argparse
import sys

from .commands import bench, check, dwq, lora, perplexity

# Their flags are mlx-lm's to parse.
_OF_MLX_LM = {"lora": lora, "dwq": dwq, "perplexity": perplexity}


def main() -> int:
    if sys.argv[1:] and sys.argv[1] in _OF_MLX_LM:
        return int(_OF_MLX_LM[sys.argv[1]].run(sys.argv[2:]))
    parser = argparse.ArgumentParser(prog="python -m mlx_xent", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in ("check", check), ("bench", bench):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    for name, module in _OF_MLX_LM.items():
        commands.add_parser(name, help=module.__doc__)
    args = parser.parse_args()
    try:
        return int(args.run(args))
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
