"""The ways to make a container out of Edits. contract.py says what each must do."""
