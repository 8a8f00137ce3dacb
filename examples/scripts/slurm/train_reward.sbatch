#!/bin/bash
# Trains a reward model. See docs/slurm.md.
#     sbatch train_reward.sbatch OVERRIDES OF aligner train-reward
# EDIT: enable the lines that start with ## by removing one #, and request one task per GPU.
#
#SBATCH --job-name=aligner-train-reward --output=%x-%j.out --open-mode=append --requeue
# EDIT: how many seconds before the time limit to pause. Allow for a step and a save, and stay well below --time.
#SBATCH --signal=USR1@600
#SBATCH --nodes=1 --ntasks-per-node=1 --cpus-per-task=2 --time=04:00:00
##SBATCH --account=EDIT --partition=EDIT
##SBATCH --gpus-per-node=1 --mem=64G
set -uo pipefail

# EDIT: srun's options for a container with aligner in it. Leave this empty if aligner is installed on the nodes.
container=()  # (--container-image=IMAGE --container-mounts=/shared:/shared --container-workdir="$PWD")
aligner=${ALIGNER:-aligner}
# EDIT: export HF_HUB_OFFLINE=1 if the nodes have no network. `aligner check` on the login node downloads the models.
max_requeues=100

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=60 "${container[@]}" \
    "$aligner" train-reward "$@"
status=$?
if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "The run is saved and paused. Requeuing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
