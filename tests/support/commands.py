import subprocess
import sys

from typer.testing import CliRunner

from rdk_cli.app import app

RDK = [sys.executable, "-c", "from rdk_cli.main import main; main()"]


def run(*words, stdin=None, code=0):
    """The command, in this process."""
    result = CliRunner().invoke(
        app, [str(word) for word in words], input=stdin, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def error_of(*words):
    """The one line of a command that fails, after at most its first line."""
    result = run(*words, code=1)
    *first, line = result.stderr.splitlines()
    assert line.startswith("error: ") and not result.stdout
    assert not first or (len(first) == 1 and first[0].endswith("..."))
    return line


def run_apart(*words, code=0, **options):
    result = subprocess.run([*RDK, *map(str, words)], capture_output=True, text=True, **options)
    assert result.returncode == code, result.stderr[-6000:]
    return result
