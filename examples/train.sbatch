#!/bin/bash
# From the repository's root, with jengine on the PATH:
#   sbatch examples/train.sbatch configs/llama3-8b-128k-16xh100.yaml data.train=chats.jsonl
# One process drives a node's GPUs. For one process a GPU, use --ntasks-per-node=8 and --cpus-per-task=8.
#SBATCH --job-name=jengine
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# output_dir must be on a file system that every node sees. A requeued job resumes from its newest checkpoint.
srun --kill-on-bad-exit jengine verify "$@"
srun --kill-on-bad-exit jengine train "$@"
