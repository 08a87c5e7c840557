# DeepSpeed's ZeRO on one machine. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: bf16
use_cpu: false
deepspeed_config:
  # Stage 1 splits the optimiser's state over the ranks, 2 also the gradients, and 3 also the weights.
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  # Without it, stage 3 would save no model that from_pretrained can load.
  zero3_save_16bit_model: true
