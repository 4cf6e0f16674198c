# One GPU writes while another paints the request before. GLM-Image's two networks then have a GPU each;
# HunyuanImage-3.0 has one, and holds a copy of it on both.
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
