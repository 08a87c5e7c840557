title: Calibration methods on CIFAR-10, with a small ViT
recipe: classify_images
pick: nll
measures: [accuracy, nll, ece, corruption_accuracy, corruption_ece]
common:
  train_file: $data/cifar10/train.parquet
  validation_file: $data/cifar10/validation.parquet
  test_file: $data/cifar10/test.parquet
  max_train_samples: 5000
  hidden_size: 64
  num_layers: 2
  patch_size: 8
  # Without augmentation, so that the baseline becomes overconfident in a short run.
  crop: false
  flip: false
  per_device_train_batch_size: 128
  num_train_epochs: 25
  corruptions: true
  max_corruption_samples: 100
  save_strategy: "no"
  eval_strategy: "no"
tune:
  learning_rate: [1e-3, 3e-3]
arms:
  plain:
  smoothing 0.1:
    label_smoothing_factor: 0.1
  focal, γ 3:
    focal_gamma: 3
  mixup, α 1:
    mixup_alpha: 1
  BatchNorm, T 1:
    head_temperature: 1
  BatchNorm, T √M:
    head_temperature: sqrt
  analytic T:
    head_temperature: auto
  analytic T, smoothing 0.1:
    head_temperature: auto
    label_smoothing_factor: 0.1
  MaCS:
    macs: true
