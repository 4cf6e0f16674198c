# The AR phase and denoising run on one GPU, with one copy of the weights.
# HunyuanImage-3.0 needs FP8 to fit on an H200.
#   diptych generate "A fox asleep on fresh snow" --model tencent/HunyuanImage-3.0-Instruct \
#       --deploy-config examples/one-gpu.yaml
quantization: fp8
stages:
  - stage_id: 0
    model_stage: ar
    devices: 0
  - stage_id: 1
    model_stage: dit
    devices: 0
