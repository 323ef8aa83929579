#!/bin/bash
# Trains on every GPU of the allocation, over as many allocations as it takes:
#   sbatch train.sbatch job --input_file shards --arch bert_base --num_train_steps 1000000
#SBATCH --job-name=coord
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --requeue
# Without this, Slurm ends the whole job when one node fails.
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u
job=${1:?name a folder for the job, and then give the flags of coord launch}
shift

# Five minutes before the time limit: save, and return to the queue.
out_of_time=false
trap 'out_of_time=true; kill -TERM "$launch"' USR1
# On pre-emption, Slurm requeues the job itself. This script must outlast the checkpoint.
terminated=false
trap 'terminated=true; kill -TERM "$launch"' TERM

# No srun here: coord starts a worker on each node.
coord launch --output_dir "$job" "$@" &
launch=$!
while kill -0 "$launch" 2>/dev/null; do wait "$launch"; done
wait "$launch"
status=$?

[ "$status" = 0 ] || exit "$status"
if $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
elif $terminated; then
    # The launch has saved, but a job that waits for this one's success must not start.
    exit 143
fi
