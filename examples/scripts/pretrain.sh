#!/bin/bash
#SBATCH --job-name=qwen3-32b
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:h100:8
#SBATCH --time=24:00:00
# An ordinary Megatron-LM job. Try: mw plan examples/scripts/pretrain.sh
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1

TP=8
PP=2
MICRO_BATCH=1
GLOBAL_BATCH=512
SEQ_LEN=4096
OUTPUT=${OUTPUT:-/scratch/qwen3-32b}

MODEL_ARGS=(
    --num-layers 64 --hidden-size 5120 --ffn-hidden-size 25600
    --num-attention-heads 64 --group-query-attention --num-query-groups 8 --kv-channels 128
    --qk-layernorm --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 40960
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
)
PARALLEL_ARGS=(
    --tensor-model-parallel-size $TP
    --pipeline-model-parallel-size $PP
    --sequence-parallel
    --use-distributed-optimizer
    --overlap-grad-reduce
    --overlap-param-gather
)
TRAINING_ARGS=(
    --micro-batch-size $MICRO_BATCH --global-batch-size $GLOBAL_BATCH --seq-length $SEQ_LEN
    --bf16 --transformer-impl transformer_engine --train-iters 50000 --lr 3e-4 --lr-decay-style cosine
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-32B
    --data-path /data/corpus_text_document --split 99,1,0 --eval-interval 1000 --eval-iters 10
    --save "$OUTPUT" --load "$OUTPUT" --ckpt-format torch_dist --save-interval 1000 --log-interval 1
)

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node 8 \
    --rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR:29500" --rdzv_id "$SLURM_JOB_ID" \
    pretrain_gpt.py "${MODEL_ARGS[@]}" "${PARALLEL_ARGS[@]}" "${TRAINING_ARGS[@]}"
