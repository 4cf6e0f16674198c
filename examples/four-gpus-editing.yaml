# The layout of four-gpus.yaml, with defaults for editing: the output keeps the aspect ratio of the input image.
#   diptych generate "Make it winter" --image park.jpg --model tencent/HunyuanImage-3.0-Instruct \
#       --deploy-config examples/four-gpus-editing.yaml
base_config: four-gpus.yaml
mode: image-editing
stages:
  - stage_id: 1
    default_sampling_params:
      infer_align_image_size: true
