"""What the tests of installs and packages share."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAIN_JOB = Path(__file__).with_name("main_job.py")


def run(*command, status=0, cwd=None, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, cwd=cwd, env=environment
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def only(folder, name):
    [found] = folder.rglob(name)
    return found


def set_up(command):
    """Runs a function of tools/setup.sh."""
    run("bash", "-c", f"source tools/setup.sh && {command}", cwd=ROOT)


def commit_working_tree(folder):
    """Makes a repository whose one commit is the working tree."""
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, f"--work-tree={ROOT}", "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=The working tree")
    run(*git, "reset", "--hard")
    return folder


def new_environment(folder, *requirement, python=sys.executable):
    """Returns its Python, which has mstore and what that requires."""
    run(python, "-m", "venv", "--without-pip", folder / "venv")
    made = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", made]
    run(*pip, "install", "--no-compile", *requirement, PYTHONPATH="", TMPDIR=folder, CCACHE_BASEDIR=folder)
    packages = json.loads(run(*pip, "list", "--format=json", PYTHONPATH=""))
    assert {package["name"].replace("-", "_") for package in packages} == {"mstore", "numpy", "ml_dtypes"}
    return made


def do_main_job(python, remote, loader=(), status=0):
    """`loader` starts both Python and the command."""
    job = [*loader, python, "-I", "-Werror", MAIN_JOB, remote, *loader]
    return run(*job, cwd=python.parents[2], status=status, PATH="")
