# FSDP2 on one machine, for a model that is too large for one GPU. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false
  # With a sharded state dict, no model that from_pretrained can load would be saved.
  fsdp_state_dict_type: FULL_STATE_DICT
