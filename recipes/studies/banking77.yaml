title: Smoothing priors on banking77, whose classes are imbalanced
recipe: classify_text
measures: [macro_f1, nll, ece, overconfidence]
common:
  model_name_or_path: google/bert_uncased_L-2_H-128_A-2
  train_file: $data/banking77/train.csv
  test_file: $data/banking77/test.csv
  # Long enough for the baseline to become overconfident.
  max_tokens_per_batch: 1536
  learning_rate: 3e-3
  num_train_epochs: 16
  save_strategy: "no"
  eval_strategy: "no"
arms:
  no smoothing:
    label_smoothing_factor: 0
  uniform 0.1:
    label_smoothing_factor: 0.1
  class frequency 0.1:
    label_smoothing_factor: 0.1
    smoothing_prior: class_frequency
