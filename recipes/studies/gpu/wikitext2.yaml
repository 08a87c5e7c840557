# Full size, for a GPU. NOT RUN: its flags are checked, but its sizes and rates are untried.
title: Label smoothing on all of WikiText-2
recipe: language_model
measures: [perplexity, ece, overconfidence]
common:
  dataset_name: Salesforce/wikitext
  dataset_config_name: wikitext-2-raw-v1
  from_scratch: true
  smoothing_prior: uniform
  vocab_size: 16000
  hidden_size: 512
  num_layers: 6
  block_size: 256
  max_tokens_per_batch: 16384
  per_device_eval_batch_size: 64
  num_train_epochs: 40
  bf16: true
tune:
  learning_rate: [3e-4, 1e-3, 2e-3]
arms:
  no smoothing:
    label_smoothing_factor: 0
  uniform 0.1:
    label_smoothing_factor: 0.1
  unigram 0.1:
    label_smoothing_factor: 0.1
    smoothing_prior: unigram
