# Full size, for a GPU. NOT RUN: its flags are checked, but its sizes and rates are untried.
title: The analytic temperature on all of CIFAR-100, with a head on frozen DINOv2 features
recipe: ../frozen_head.py
measures: [accuracy, nll, ece]
common:
  dataset_name: uoft-cs/cifar100
  label_column: fine_label
  model_name_or_path: facebook/dinov2-base
  num_train_epochs: 50
  lr_scheduler_type: cosine
tune:
  learning_rate: [1e-3, 1e-2, 1e-1]
arms:
  plain:
  analytic T:
    head_temperature: auto
  T 1:
    head_temperature: 1
  T 4:
    head_temperature: 4
  T 16:
    head_temperature: 16
  T 64:
    head_temperature: 64
