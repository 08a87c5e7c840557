title: Label smoothing on scikit-learn's digits
recipe: classify_images
seeds: [0, 1]
common:
  head_temperature: none
  num_train_epochs: 15
  hidden_size: 48
  num_layers: 2
  learning_rate: 3e-3
  crop: false
arms:
  plain:
  smoothing 0.1:
    label_smoothing_factor: 0.1
