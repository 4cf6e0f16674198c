# Disaggregated stages: one GPU runs the AR phase while another denoises the previous request.
# Each GPU holds one of the two networks of GLM-Image. HunyuanImage-3.0 has one backbone, so both GPUs hold a copy.
#   diptych serve --model zai-org/GLM-Image --deploy-config examples/stages-apart.yaml
connectors:
  this_host:
    name: SharedMemoryConnector
stages:
  - stage_id: 0
    model_stage: ar
    devices: 0
    output_connectors:
      to_stage_1: this_host
  - stage_id: 1
    model_stage: dit
    devices: 1
    input_connectors:
      from_stage_0: this_host
