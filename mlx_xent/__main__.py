"""Fused and logit-free cross-entropy for MLX."""

import argparse
import sys

from .commands import run


def main() -> int:
    name, *flags = sys.argv[1:] or [""]
    if name == "run":
        return run.run(flags)

    # Not before: a module that is loaded hides one of that name beside the program of `run`.
    from .commands import bench, check, dwq, lora, upstream

    if name in ("lora", "dwq"):
        return (lora if name == "lora" else dwq).run(flags)
    theirs = upstream.commands()
    if name == "perplexity" or name in theirs:
        return upstream.run(name, flags)

    others = ", ".join(theirs) or "none, since it is not installed"
    epilog = f"Any of mlx-lm's commands runs under mlx_xent.enable(). It has {others}."
    parser = argparse.ArgumentParser("python -m mlx_xent", description=__doc__, epilog=epilog)
    commands = parser.add_subparsers(dest="command", required=True)
    for word, module in ("run", run), ("lora", lora), ("dwq", dwq):  # they parse their own flags
        commands.add_parser(word, help=module.__doc__)
    commands.add_parser("perplexity", help="Run mlx_lm.perplexity without storing the logits.")
    for word, module in ("check", check), ("bench", bench):
        command = commands.add_parser(word, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if name[:1] not in ("", "-") and name not in commands.choices:
        parser.error(f"{name!r} is not a command of mlx_xent or of mlx-lm, which has {others}")
    args = parser.parse_args()
    try:
        return int(args.run(args))
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
