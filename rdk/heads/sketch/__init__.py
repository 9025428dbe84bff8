"""The sketch head: guess the cold logits cheaply, then compute the few that matter."""
