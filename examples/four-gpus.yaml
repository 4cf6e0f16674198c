# Four GPUs run the AR phase as TP4 and denoising as TP2 x Ulysses2.
# Both stages name the same devices, so they share one copy of the weights.
#   diptych generate "A fox asleep on fresh snow" --model tencent/HunyuanImage-3.0-Instruct \
#       --deploy-config examples/four-gpus.yaml
stages:
  - stage_id: 0
    model_stage: ar
    devices: "0,1,2,3"
    tensor_parallel_size: 4
  - stage_id: 1
    model_stage: dit
    devices: "0,1,2,3"
    parallel_config:
      tensor_parallel_size: 2
      ulysses_degree: 2
