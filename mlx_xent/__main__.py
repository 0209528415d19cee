"""The `mlx_xent` command and `python -m mlx_xent`, which hand their words to one of `commands/`."""

import argparse
import sys

from .commands import run


def main() -> int:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    flags = sys.argv[2:]
    if command == "run":
        return run.run(flags)

    # These imports come after `run`, because each module that they load would hide a module of
    # the same name beside the user's program.
    from .commands import dwq, lora, routes

    if command == "lora":
        return lora.run(flags)
    if command == "dwq":
        return dwq.run(flags)
    mlx_lm_commands = routes.mlx_lm_commands()
    if command == "perplexity" or command in mlx_lm_commands:
        return routes.run_mlx_lm(command, flags)
    return _parse_and_run(command, mlx_lm_commands)


def _parse_and_run(command: str, mlx_lm_commands: list[str]) -> int:
    """Run `check` or `bench`. For any other command line, exit with the help or an error."""
    from .commands import bench, check, dwq, lora

    listing = ", ".join(mlx_lm_commands) or "none, since it is not installed"
    parser = argparse.ArgumentParser(
        "mlx_xent",
        description="Fused and logit-free cross-entropy for MLX.",
        epilog=f"Any of mlx-lm's commands runs under mlx_xent.enable(). It has {listing}.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    # These four commands parse their own flags, and are here only to be listed in the help.
    subparsers.add_parser("run", help=run.HELP)
    subparsers.add_parser("lora", help=lora.HELP)
    subparsers.add_parser("dwq", help=dwq.HELP)
    subparsers.add_parser("perplexity", help="Run mlx_lm.perplexity without storing the logits.")
    for name, module in ("check", check), ("bench", bench):
        subparser = subparsers.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)

    names_a_command = command != "" and not command.startswith("-")
    if names_a_command and command not in subparsers.choices:
        parser.error(f"{command!r} is not a command of mlx_xent or of mlx-lm, which has {listing}")
    args = parser.parse_args()
    try:
        return int(args.run(args))
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
