#!/usr/bin/env python3
"""Stands in for sbatch, squeue, scancel and scontrol, by the name that it is called with.

Each job is a folder in $FAKE_SLURM, with its script, the id of its process and its state.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

root = Path(os.environ["FAKE_SLURM"])
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
RUN = 'sh script & echo $! > pid; wait $! && end=COMPLETED; [ -s state ] || echo "${end:-FAILED}" > state'


def state(job):
    return (job / "state").read_text().strip() or "RUNNING"


def named():
    return [
        job
        for job in root.glob("eva-*")
        if job.suffix and job.stem in options.get("--name", "").split(",")
    ]


def sbatch():
    with open(root / "arguments", "a") as log:
        print(*sys.argv[1:], file=log)
    count = int(options["--array"].split("-")[1]) + 1
    if options.get("--partition") == "absent":
        sys.exit("sbatch: error: invalid partition specified: absent")
    if count + sum(state(job) == "RUNNING" for job in root.glob("eva-*")) > int(
        os.environ.get("MOST_JOBS", "99")
    ):
        sys.exit("sbatch: error: QOSMaxSubmitJobPerUserLimit")
    script = sys.stdin.read().replace(os.environ.get("UNSEEN", "\0"), "/no/such/folder")
    for index in range(count):
        job = root / f"{options['--job-name']}.{index}"
        job.mkdir()
        (job / "script").write_text(script)
        (job / "state").touch()
        variables = {
            **os.environ,
            "SLURM_ARRAY_TASK_ID": str(index),
            "SLURMD_NODENAME": "n1",
        }
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.Popen(
            ["sh", "-c", RUN], cwd=job, env=variables, start_new_session=True, **quiet
        )


def squeue():
    for job in named():
        print(job.stem, job.suffix[1:], job.name, state(job), "n1")


def scancel():
    for job in named():
        if state(job) == "RUNNING":
            (job / "state").write_text("CANCELLED")
            with suppress(OSError, ValueError):
                os.kill(int((job / "pid").read_text()), signal.SIGTERM)


def scontrol():
    print("MaxArraySize            = 3")


globals()[Path(sys.argv[0]).name]()
