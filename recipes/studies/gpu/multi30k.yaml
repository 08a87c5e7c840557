# Full size, for a GPU. NOT RUN: its flags are checked, but its sizes and rates are untried.
title: Label smoothing and desmoothing on all of Multi30k
recipe: translate
pick: bleu
measures: [bleu, length_ratio, perplexity, ece]
common:
  train_file: $data/multi30k/train
  validation_file: $data/multi30k/val
  test_file: $data/multi30k/test2016
  from_scratch: true
  smoothing_prior: uniform
  hidden_size: 256
  num_layers: 4
  dropout: 0.3
  max_tokens_per_batch: 8192
  num_train_epochs: 80
  bf16: true
tune:
  learning_rate: [5e-4, 1e-3, 2e-3]
arms:
  no smoothing:
    label_smoothing_factor: 0
  uniform 0.1:
    label_smoothing_factor: 0.1
  unigram 0.1:
    label_smoothing_factor: 0.1
    smoothing_prior: unigram
  uniform, desmoothed:
    model_of: uniform 0.1
    versus: uniform 0.1
    desmooth: true
  uniform, beam 25:
    model_of: uniform 0.1
    versus: uniform 0.1
    num_beams: 25
  uniform, beam 25, desmoothed:
    model_of: uniform 0.1
    versus: uniform, beam 25
    num_beams: 25
    desmooth: true
