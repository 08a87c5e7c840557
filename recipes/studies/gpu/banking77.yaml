# Full size, for a GPU. NOT RUN: its flags are checked, but its sizes and rates are untried.
title: Smoothing priors on banking77, with RoBERTa
recipe: classify_text
measures: [macro_f1, nll, ece, overconfidence]
common:
  model_name_or_path: FacebookAI/roberta-base
  train_file: $data/banking77/train.csv
  test_file: $data/banking77/test.csv
  num_train_epochs: 15
  bf16: true
tune:
  learning_rate: [2e-5, 5e-5, 1e-4]
arms:
  no smoothing:
    label_smoothing_factor: 0
  uniform 0.1:
    label_smoothing_factor: 0.1
  class frequency 0.1:
    label_smoothing_factor: 0.1
    smoothing_prior: class_frequency
