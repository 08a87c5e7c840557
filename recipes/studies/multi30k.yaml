title: Label smoothing and desmoothing on Multi30k, English to German
recipe: translate
pick: bleu
measures: [bleu, length_ratio, perplexity, ece]
common:
  train_file: $data/multi30k/train
  validation_file: $data/multi30k/val
  test_file: $data/multi30k/test2016
  max_train_samples: 6000
  max_eval_samples: 200
  max_predict_samples: 500
  from_scratch: true
  smoothing_prior: uniform
  vocab_size: 2000
  hidden_size: 96
  num_layers: 2
  dropout: 0
  max_tokens_per_batch: 1024
  # At 3e-3, about half of the runs stall at half the BLEU, and the seed hides any effect of smoothing.
  learning_rate: 1e-3
  num_train_epochs: 16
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
