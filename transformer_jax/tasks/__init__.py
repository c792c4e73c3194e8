"""What is learned: each task has its model, its batches, its loss and its scores."""
