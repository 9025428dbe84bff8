"""From statistics to token maps and weaker-drafter probabilities."""
