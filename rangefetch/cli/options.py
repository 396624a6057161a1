"""The `--socket` option of the commands that talk to a daemon."""

import click

socket_option = click.option("--socket", metavar="PATH", help="The daemon's socket. [default: RANGEFETCH_SOCKET]")
