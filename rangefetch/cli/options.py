"""The option that every command but `serve` and `run` has."""

import click

socket_option = click.option("--socket", metavar="PATH", help="The daemon's socket. [default: RANGEFETCH_SOCKET]")
