"""A config file, and ways to look at a resolved deployment."""

import json

import yaml

DISAGGREGATED = """\
pipeline: hunyuan_image_3_moe
connectors:
  fast:
    name: MooncakeTransferEngineConnector
    extra: {host: auto, protocol: tcp, zmq_port: 50051}
  other:
    name: VendorConnector
    extra: {address: "${NOT_SET_ANYWHERE}"}
stages:
  - stage_id: 0
    devices: "0,1"
    tensor_parallel_size: 2
    enforce_eager: true
    hf_overrides: {rope_parameters: {mrope_section: [0, 32, 32]}}
    output_connectors: {to_stage_1: fast}
    default_sampling_params: {temperature: 0, max_tokens: 99, detokenize: true}
  - stage_id: 1
    devices: [2, 3]
    parallel_config: {tensor_parallel_size: 2, enable_expert_parallel: true, pipeline_parallel_size: 1}
    input_connectors: {from_stage_0: fast}
    default_sampling_params: {num_inference_steps: 7, guidance_scale: 0}
edges:
  - {from: 0, to: 1, window_size: -1, max_inflight: 3}
platforms:
  npu:
    stages: [{stage_id: 0, tensor_parallel_size: 4, unheard_of: 1}]
"""


def write_config(folder, content, name="config.yaml"):
    if not isinstance(content, str):
        content = json.dumps(content, indent="\t") if name.endswith(".json") else yaml.safe_dump(content)
    (path := folder / name).write_text(content)
    return path


def layout(deployment):
    return [(stage.phase, stage.devices) for stage in deployment.stages]


def chosen(deployment, number=0):
    return deployment.stages[number].options.model_dump(exclude_unset=True)


def warned(deployment, *words):
    return any(all(word in warning for word in words) for warning in deployment.warnings)
