title: Label smoothing on WikiText-2
recipe: language_model
measures: [perplexity, ece, overconfidence]
common:
  train_file: $data/wikitext2/train.txt
  validation_file: $data/wikitext2/valid.txt
  test_file: $data/wikitext2/test.txt
  max_train_samples: 2000
  max_eval_samples: 300
  max_predict_samples: 800
  from_scratch: true
  smoothing_prior: uniform
  vocab_size: 2000
  hidden_size: 96
  num_layers: 2
  dropout: 0
  block_size: 64
  stride: 64
  max_tokens_per_batch: 1024
  per_device_eval_batch_size: 64
  learning_rate: 3e-3
  num_train_epochs: 10
  save_strategy: "no"
  eval_strategy: "no"
arms:
  no smoothing:
    label_smoothing_factor: 0
  uniform 0.1:
    label_smoothing_factor: 0.1
  unigram 0.1:
    label_smoothing_factor: 0.1
    smoothing_prior: unigram
