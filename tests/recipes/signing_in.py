"""A task that looks for its workers without TensorFlow. Arguments: the name of its job, and its patience."""

import json
import os
import sys

from stepkit.distribute.clusters.srun import find_workers

found = find_workers(lambda: sys.argv[1], float(sys.argv[2]))
told = [int(os.environ["SLURM_PROCID"]), os.environ.get("SLURMD_NODENAME"), found and vars(found)]
os.write(1, json.dumps(told).encode() + b"\n")
