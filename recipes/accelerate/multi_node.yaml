# DDP on several machines that share output_dir. num_processes counts the GPUs of all of them.
# On each machine, add --machine_rank N and --main_process_ip with the address of machine 0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
mixed_precision: bf16
use_cpu: false
