#!/usr/bin/env bash
# What a pruned model loses by the original's run, against its own. See docs/shrink/pruning.md.
# Usage: chain_quality.sh RUN TEXT NEW_FOLDER, with llama.cpp's programs on PATH.
# RUN is the first of those that pruning_quality.py has made of TEXT.
set -euo pipefail
original=$(realpath "$1") text=$(realpath "$2")
vllm-calib prune "$original" --ratio 0.25 --out "$3/pruned"
cd "$3"
awk 'int(NR / 40) % 6 == 0' "$text" > calibration.txt
awk 'int(NR / 40) % 12 == 3' "$text" > held-out.txt
vllm-calib run pruned --data calibration.txt --text-window 512 --max-prompts 32 --out fresh

vllm-calib export fp8 "$original" --model pruned --out fp8-reused
vllm-calib export fp8 fresh --out fp8-fresh
vllm-calib compare pruned fp8-reused fp8-fresh --data held-out.txt --text-window 512 --max-prompts 4

convert_hf_to_gguf.py pruned --outtype f16 --outfile f16.gguf
for folder in pruned fresh; do
  llama-quantize --imatrix $folder/calib.imatrix.gguf f16.gguf Q2_K.gguf Q2_K
  llama-quantize --allow-requantize Q2_K.gguf rounded.gguf F32
  llama-perplexity -m rounded.gguf -f held-out.txt -c 512 --chunks 8 --no-escape 2>&1 | grep 'Final estimate'
done
