title: The analytic temperature in the paper's manner, with SGD and long runs, for a GPU
recipe: classify_images
pick: accuracy
measures: [accuracy, nll, ece]
seeds: [0]
common:
  train_file: $data/cifar100/train.parquet
  validation_file: $data/cifar100/validation.parquet
  test_file: $data/cifar100/test.parquet
  num_train_epochs: 160
  per_device_train_batch_size: 128
  crop: true
  flip: true
  baseline: false
  save_strategy: "no"
  eval_strategy: "no"
  optim: sgd
  optim_args: momentum=0.9
  learning_rate: 0.1
  weight_decay: 1e-4
  # Clipping would undo what T does to the gradient's length.
  max_grad_norm: 0
arms:
  # This ResNet's first layers shrink an image to a quarter, so its blocks see 32 px, as the paper's do.
  ResNet: {architecture: resnet, hidden_size: 256, image_size: 128}
  ResNet, smoothed: {architecture: resnet, hidden_size: 256, image_size: 128, label_smoothing_factor: 0.1}
  ResNet, BatchNorm and T 1: {architecture: resnet, hidden_size: 256, image_size: 128, head_temperature: 1}
  ResNet, without CSG: {architecture: resnet, hidden_size: 256, image_size: 128, head_temperature: no_csg}
  ResNet, with CSG: {architecture: resnet, hidden_size: 256, image_size: 128, head_temperature: auto}
  ViT: {hidden_size: 192, num_layers: 6}
  ViT, BatchNorm and T 1: {hidden_size: 192, num_layers: 6, head_temperature: 1, versus: ViT}
  ViT, with CSG: {hidden_size: 192, num_layers: 6, head_temperature: auto, versus: ViT}
