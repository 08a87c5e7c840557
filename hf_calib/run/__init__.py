"""What every task shares: the `Task` and `Scorer` interfaces, and the steps from predictions to a finished folder."""
