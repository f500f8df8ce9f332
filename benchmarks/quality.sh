#!/usr/bin/env bash
# The quality of a low-bit GGUF. See docs/shrink/comparing.md.
# Usage: quality.sh MODEL_FOLDER TEXT NEW_FOLDER, with llama.cpp's programs on PATH.
set -euo pipefail
model=$(realpath "$1") text=$(realpath "$2")
mkdir "$3" && cd "$3"

# Blocks of 40 lines from all over the text.
awk 'int(NR / 40) % 6 == 0' "$text" > calibration.txt
awk 'int(NR / 40) % 12 == 3' "$text" > held-out.txt
TIMEFORMAT="calibrated in %R s"
time vllm-calib run "$model" --data calibration.txt --text-window 512 --max-prompts 32 --out run

convert_hf_to_gguf.py "$model" --outtype f32 --outfile f32.gguf
time llama-imatrix -m f32.gguf -f calibration.txt -c 512 --chunks 32 --no-ppl --no-escape \
  -t "$(nproc)" -o theirs.gguf
llama-quantize --imatrix run/calib.imatrix.gguf f32.gguf ours-Q2_K.gguf Q2_K
llama-quantize --imatrix theirs.gguf f32.gguf theirs-Q2_K.gguf Q2_K
llama-quantize f32.gguf none-Q2_K.gguf Q2_K
scoring=(-f held-out.txt -c 512 --chunks 16 --no-escape --kl-divergence-base logits)
llama-perplexity -m f32.gguf "${scoring[@]}"
for kind in ours theirs none; do
  # The same weights in float32, which a build without AVX scores four times as fast.
  llama-quantize --allow-requantize "$kind-Q2_K.gguf" rounded.gguf F32
  llama-perplexity -m rounded.gguf "${scoring[@]}" --kl-divergence > "$kind.txt"
done

grep -E '^(Mean +(PPL\((Q|base)\) |KLD)|Same top p)' ours.txt theirs.txt none.txt
