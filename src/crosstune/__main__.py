"""Starts the `crosstune` command."""

from crosstune.cli.process import ending_cleanly


def main() -> None:
    with ending_cleanly():  # Before the imports, which are long enough for Ctrl-C to fall in.
        from crosstune.cli import main as commands

        commands.main()


if __name__ == "__main__":
    main()
