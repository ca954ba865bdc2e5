#!/usr/bin/env bash
# Trains on every node of the allocation. With verl_lite's environment active:
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 --mem=384G multi_node.sbatch [--config-name NAME] OVERRIDES...
#SBATCH --job-name=verl_lite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

python=${VERL_LITE_PYTHON:-python}
# Slurm runs a copy of this file, so the package has to say where the rest is.
recipes=$("$python" -c 'from verl_lite.resources import shipped_folder; print(shipped_folder("recipes"))')
source "$recipes/slurm/job.sh"

start_ray
train "trainer.nnodes=$SLURM_JOB_NUM_NODES" "$@"
