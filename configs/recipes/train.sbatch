#!/bin/sh
# sbatch train.sbatch IMAGE COMMAND...
#SBATCH --gres=gpu:1
image=$1
shift
# `all` is all that Slurm gave this job. `exec` lets scancel's signal reach gpuexec.
exec gpuexec run --image "$image" --gpus all -v "$PWD:/work" --workdir /work -- "$@"
