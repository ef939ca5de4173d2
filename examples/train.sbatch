#!/bin/bash
# From the repository's root, with jengine on the PATH:
#   sbatch examples/train.sbatch configs/llama3-8b-128k-16xh100.yaml data.train=chats.jsonl
# One process drives a node's GPUs. For one process a GPU, use --ntasks-per-node=8 and --cpus-per-task=8.
# output_dir must be on a file system that every node sees, or in a bucket.
#SBATCH --job-name=jengine
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
# All of a node's memory, since a save copies the state there.
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Notice to this script, in seconds before the time limit. It must cover a step and a save.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Without a limit, a job that is too short to finish one step would come back for ever.
max_requeues=${MAX_REQUEUES:-30}
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# The signal goes to the tasks and not to srun, which would kill them.
noticed=0
trap 'noticed=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

run() {
  srun --kill-on-bad-exit jengine "$@" & # Bash runs no trap during a command in the foreground.
  while kill -0 $! 2>/dev/null; do wait $! || true; done
  wait $!
}

# A job that is still verifying at the notice would never get to train, so it is not requeued.
run verify "$@"
if ((noticed)); then exit 143; fi
status=0
run train "$@" || status=$?

# SLURM does not requeue at the time limit. The status cannot tell the notice from an error, after which srun ends the
# other tasks with SIGTERM too.
if ((noticed && status)); then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "Requeueing. The job will resume from its newest checkpoint."
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Not requeueing after $max_requeues restarts (MAX_REQUEUES). Submit the job again to resume." >&2
  fi
fi
exit "$status"
