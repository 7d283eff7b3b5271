"""The entry point of the ``mscan`` command. The commands are in ``mscan.tools.commands``."""

import sys
from collections.abc import Sequence

from mscan.tools.commands.dispatch import dispatch_command
from mscan.tools.exit_status import exit_on_error


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error():
        dispatch_command(sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    main()
