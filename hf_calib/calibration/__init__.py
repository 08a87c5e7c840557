"""What is fitted after training: repairs, thresholds, abstention and sets, and the record of them."""
