#!/bin/bash
# Checks that a job's nodes give the right numbers, alone and together. See docs/selftest.md.
#     sbatch selftest.sbatch [--vllm PROGRAM]
# Submit it from a folder that all nodes share.
# EDIT: enable the lines that start with ## by removing one #, and request one task per GPU.
#
#SBATCH --job-name=aligner-selftest --output=%x-%j.out
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --time=00:45:00
##SBATCH --account=EDIT --partition=EDIT
##SBATCH --gpus-per-node=1 --mem=64G
set -uo pipefail

# EDIT: srun's options for a container with aligner in it. Leave this empty if aligner is installed on the nodes.
container=()  # (--container-image=IMAGE --container-mounts=/shared:/shared --container-workdir="$PWD")
aligner=${ALIGNER:-aligner}
folder=$PWD/aligner-selftest-$SLURM_JOB_ID
options=(--cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${container[@]}")

echo "Every layout, on all tasks together:"
srun "${options[@]}" --kill-on-bad-exit=0 --wait=60 "$aligner" selftest --folder "$folder/all" --json "$folder/all.json"
status=$?
echo "The first node alone, with whole runs:"
srun "${options[@]}" --nodes=1 --ntasks=1 --ntasks-per-node=1 \
    "$aligner" selftest --folder "$folder/one" --json "$folder/one.json" "$@" || status=$?
exit "$status"
