#!/bin/bash
# A reward server that stays up for many runs. See docs/slurm.md.
#     sbatch reward_server.sbatch FOLDER OVERRIDES OF aligner serve-reward
# The job writes address.json to FOLDER, and an access token that only you can read.
# EDIT: enable the lines that start with ## by removing one #, and request one task per GPU.
#
#SBATCH --job-name=aligner-reward --output=%x-%j.out --open-mode=append
#SBATCH --signal=USR1@30
#SBATCH --nodes=1 --ntasks-per-node=1 --cpus-per-task=2 --time=04:00:00
##SBATCH --account=EDIT --partition=EDIT
##SBATCH --gpus-per-node=1 --mem=64G
set -uo pipefail

# EDIT: srun's options for a container with aligner in it. Leave this empty if aligner is installed on the nodes.
container=()  # (--container-image=IMAGE --container-mounts=/shared:/shared --container-workdir="$PWD")
aligner=${ALIGNER:-aligner}
# EDIT: export HF_HUB_OFFLINE=1 if the nodes have no network. `aligner check` on the login node downloads the models.

if (($# == 0)) || [[ $1 == *=* ]]; then
    echo "error: give the server's folder first, then its overrides." >&2
    exit 2
fi
export ALIGNER_FOLDER=$1
shift
ALIGNER_TOKEN=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
export ALIGNER_TOKEN
mkdir -p -- "$ALIGNER_FOLDER" && rm -f -- "$ALIGNER_FOLDER/token" || exit 2
(umask 077 && echo "$ALIGNER_TOKEN" >"$ALIGNER_FOLDER/token") || exit 2

exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=60 "${container[@]}" \
    "$aligner" serve-reward "exp_manager.explicit_log_dir=\${oc.env:ALIGNER_FOLDER}" \
    inference.host=auto inference.port=0 "$@"
