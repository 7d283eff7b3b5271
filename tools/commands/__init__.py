"""One module for each command, and the only code that uses argparse.

A module defines ``add_arguments(parser)`` and ``run_command(args)``, and its docstring is its ``--help`` text. It
imports heavy libraries inside ``run_command``, so that ``--help`` stays fast.
"""
