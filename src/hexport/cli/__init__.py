"""The command line. It imports nothing heavy until a command runs, so help is instant."""

from hexport.cli.entry import main as main
