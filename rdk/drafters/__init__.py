"""The kinds of drafter, one file each. `kinds` lists them."""
