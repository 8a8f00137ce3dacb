#!/bin/bash
# GRPO on Qwen3-30B-A3B: a reward function, then vLLM and the actor on two nodes of eight 80 GB GPUs each.
# See docs/mixtures.md.
#     sbatch qwen3_30b_a3b.sbatch generator.command=VLLM actor.model.data.data_prefix.train=FILE OVERRIDES
# EDIT each component: enable the lines that start with ## by removing one #.
#
#SBATCH --job-name=aligner-qwen3-30b-a3b --output=%x-%j.out --open-mode=append --requeue
# EDIT: how many seconds before the time limit to pause. Allow for a step and a save, and stay well below --time.
#SBATCH --signal=B:USR1@1800
#
# The reward server
#SBATCH --nodes=1 --ntasks-per-node=1 --cpus-per-task=8 --time=04:00:00
##SBATCH --account=EDIT --partition=EDIT
##SBATCH --mem=32G
#SBATCH hetjob
# The generator
#SBATCH --nodes=2 --ntasks-per-node=8 --cpus-per-task=8 --time=04:00:00
##SBATCH --account=EDIT --partition=EDIT
##SBATCH --gpus-per-node=8 --mem=256G
#SBATCH hetjob
# The actor
#SBATCH --nodes=2 --ntasks-per-node=8 --cpus-per-task=8 --time=04:00:00
##SBATCH --account=EDIT --partition=EDIT
##SBATCH --gpus-per-node=8 --mem=512G
set -uo pipefail

# EDIT: srun's options for a container with aligner in it. Leave this empty if aligner is installed on the nodes.
container=()  # (--container-image=IMAGE --container-mounts=/shared:/shared --container-workdir="$PWD")
aligner=${ALIGNER:-aligner}
# EDIT: export HF_HUB_OFFLINE=1 if the nodes have no network. `aligner check` on the login node downloads the models.
max_requeues=100
max_generator_restarts=3  # if it is killed. The generator itself restarts a vLLM that dies or freezes

roles=(reward generator actor)  # in the order of the components above
export ALIGNER_LAUNCH=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}
ALIGNER_TOKEN=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
export ALIGNER_TOKEN

# One task is one rank, or one GPU of the generator. Your overrides come last, so they take precedence.
overrides=(--config-name qwen3_30b_a3b)
for group in "${!roles[@]}"; do
    nodes=SLURM_JOB_NUM_NODES_HET_GROUP_$group tasks=SLURM_NTASKS_PER_NODE_HET_GROUP_$group
    overrides+=("${roles[group]}.trainer={num_nodes:${!nodes},devices:${!tasks:-1}}")
done
overrides+=("$@")

start() {
    local cores=SLURM_CPUS_PER_TASK_HET_GROUP_$1
    srun --het-group="$1" --cpus-per-task="${!cores:-1}" --kill-on-bad-exit=0 --wait=60 "${@:2}" "${container[@]}" \
        "$aligner" run --role "${roles[$1]}" "${overrides[@]}" 2>&1 | sed -u "s/^/[${roles[$1]}] /"
}
# The generator is one task on each node, with all of that node's cores and GPUs.
start_generator() {
    local nodes=SLURM_JOB_NUM_NODES_HET_GROUP_$1 tasks=SLURM_NTASKS_PER_NODE_HET_GROUP_$1
    local cores=SLURM_CPUS_PER_TASK_HET_GROUP_$1 restarts status
    for ((restarts = 1; ; restarts++)); do
        start "$1" --ntasks="${!nodes}" --ntasks-per-node=1 --cpus-per-task=$((${!cores:-1} * ${!tasks:-1}))
        status=$?
        ((status > 128 && restarts <= max_generator_restarts)) || return "$status"
        echo "The generator was killed. Restart $restarts of $max_generator_restarts."
    done
}
start_server() { if [[ ${roles[$1]} == generator ]]; then start_generator "$1"; else start "$1"; fi; }
# Every role gets the signal. The actor saves a checkpoint and exits, and the generator waits until it no
# longer needs it.
stop() { scancel --signal=USR1 "$SLURM_JOB_ID"; }

too_soon="If that is too soon, raise --time, or lower the seconds of --signal."
trap 'echo "error: SIGUSR1 came before the run began. $too_soon" >&2; exit 2' USR1
last=$((${#roles[@]} - 1))
srun --het-group="$last" --nodes=1 --ntasks=1 --ntasks-per-node=1 "${container[@]}" \
    "$aligner" check --cluster "${overrides[@]}" || exit

trap 'echo "Pausing on SIGUSR1, $SECONDS s into the job. $too_soon"; stop' USR1
trap 'echo "A server failed, for the reason above. Ending the job." >&2; stop; exit 1' USR2
servers=()
for ((group = 0; group < last; group++)); do
    { start_server "$group" || kill -USR2 $$; } &
    servers+=($!)
done
start "$last" &
actor=$!
while wait "$actor"; status=$?; kill -0 "$actor" 2>/dev/null; do :; done  # a signal interrupts wait, so retry

trap '' USR1 USR2
stop
for server in "${servers[@]}"; do timeout 30 tail --pid="$server" -s 0.1 -f /dev/null; done
if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "The run is saved and paused. Requeuing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
